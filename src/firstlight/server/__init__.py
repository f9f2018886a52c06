"""The HTTP server: shared machinery here, and a subpackage for each protocol."""
