"""Runs a graph on an NVIDIA GPU: PyTorch for memory and cuBLAS, and Triton for the rest."""
