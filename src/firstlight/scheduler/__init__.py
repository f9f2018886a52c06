"""Decides which tokens each step computes. It works with counts and ids, never tensors."""

from firstlight.scheduler.budget import Quota
from firstlight.scheduler.scheduler import Scheduler, Work

__all__ = ["Quota", "Scheduler", "Work"]
