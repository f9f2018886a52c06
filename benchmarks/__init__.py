"""Benchmarks. They are not part of the package; run them with `make bench`."""
