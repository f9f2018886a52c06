"""The machine that a plan is for."""

from firstlight.hardware.cpu import Cpu, probe_cpu

__all__ = ["Cpu", "probe_cpu"]
