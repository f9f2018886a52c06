"""Turns messages and tools into a request, and its tokens into events, for every protocol."""
