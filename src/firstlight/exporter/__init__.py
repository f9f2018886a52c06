"""Writes a checkpoint anew: merged with an adapter, quantised, in its publisher's layout."""
