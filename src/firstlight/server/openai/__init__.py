"""OpenAI's protocol: completions and chat completions, and vLLM's tokenizer routes."""
