"""One rank: allocates what its plan lists, loads its weights, and runs steps."""

from firstlight.worker.worker import Worker

__all__ = ["Worker"]
