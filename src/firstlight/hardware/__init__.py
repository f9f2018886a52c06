"""The machine that a plan is for."""

from firstlight.hardware.cpu import Cpu, probe_cpu
from firstlight.hardware.gpu import Gpus

# Either has `total_bytes` and `free_bytes`: of the RAM, or of each card.
Target = Cpu | Gpus

__all__ = ["Cpu", "Gpus", "Target", "probe_cpu"]
