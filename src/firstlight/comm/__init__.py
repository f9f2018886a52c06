"""How ranks reach each other: shared memory within a machine, and otherwise torch.distributed."""
