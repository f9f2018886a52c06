"""Reads options from command lines, config files and pasted commands, in vLLM's spellings."""
