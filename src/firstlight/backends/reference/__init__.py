"""Short, plain PyTorch: the oracle for the other backends."""
