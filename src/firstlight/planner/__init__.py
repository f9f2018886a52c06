"""Decides everything before a weight is read, or says why the model cannot start."""

from firstlight.planner.plan import Outcome, Plan, Planner
from firstlight.planner.verdict import StartRefused, Verdict

__all__ = ["Outcome", "Plan", "Planner", "StartRefused", "Verdict"]
