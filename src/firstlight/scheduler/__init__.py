"""Decides which tokens each step computes. It deals in counts and ids, never tensors."""

from firstlight.scheduler.scheduler import Scheduler, Sequence, Work

__all__ = ["Scheduler", "Sequence", "Work"]
