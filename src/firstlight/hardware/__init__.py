"""The machines that a plan is for."""

from firstlight.hardware.cluster import Cluster, Node
from firstlight.hardware.cpu import Cpu, probe_cpu
from firstlight.hardware.gpu import Gpus

Target = Cpu | Cluster | Gpus

__all__ = ["Cluster", "Cpu", "Gpus", "Node", "Target", "probe_cpu"]
