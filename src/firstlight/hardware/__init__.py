"""The machines that a plan is for."""

from firstlight.hardware.cluster import Cluster, Node
from firstlight.hardware.cpu import Cpu, probe_cpu
from firstlight.hardware.gpu import Gpus

Target = Cpu | Cluster | Gpus


def nodes_of(target: Target) -> tuple[Node, ...]:
    """None unless it is a cluster."""
    return () if isinstance(target, Cpu) else target.nodes


def is_here(target: Target) -> bool:
    return isinstance(target, Cpu) or (
        isinstance(target, Gpus) and bool(target.present) and not target.nodes
    )


__all__ = ["Cluster", "Cpu", "Gpus", "Node", "Target", "is_here", "nodes_of", "probe_cpu"]
