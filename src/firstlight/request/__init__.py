"""Checks a prompt and its parameters against the model, and makes a request of them."""
