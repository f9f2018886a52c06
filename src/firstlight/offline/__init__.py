"""The Python API: `LLM` and the engine classes, as vLLM's of the same names."""
