"""Decides everything before a weight is read, or says why the model cannot start."""

from firstlight.planner.plan import Plan, check_config, make_plan

__all__ = ["Plan", "check_config", "make_plan"]
