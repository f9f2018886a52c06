"""A backend runs a graph on one device, within its footprint."""

from __future__ import annotations

from typing import Protocol

from firstlight.footprints import CpuFootprint
from firstlight.formats import DenseRows
from firstlight.graph.batch import Chunk, Drawn
from firstlight.graph.weights import Weight
from firstlight.planner import Plan


class Backend(Protocol):
    def load(self, weight: Weight, part: int, rows: DenseRows) -> int:
        """Copies in some rows of one part. Returns how many values overflowed the stored type."""

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        """Caches every chunk before any attends, and answers the draws in order."""


def create_backend(plan: Plan) -> Backend:
    if isinstance(plan.footprint, CpuFootprint):
        from firstlight.backends.cpu.backend import CpuBackend

        return CpuBackend(plan.graph, plan.footprint, plan.memory)
    from firstlight.backends.reference.backend import ReferenceBackend

    return ReferenceBackend(plan.graph, plan.footprint.dtype, plan.memory)
