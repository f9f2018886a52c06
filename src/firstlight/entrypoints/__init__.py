"""The ways in: the command line, HTTP and the `LLM` class."""
