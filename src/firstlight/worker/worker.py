from __future__ import annotations

from firstlight.backends import create_backend
from firstlight.errors import refusal
from firstlight.footprints import LOAD_WINDOW_BYTES
from firstlight.graph.batch import Chunk, Drawn
from firstlight.graph.weights import Weight
from firstlight.planner import Plan


class Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.backend = create_backend(plan)
        for weight in plan.graph.weights:
            self._load(weight)

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        return self.backend.step(chunks)

    def _load(self, weight: Weight) -> None:
        for index, part in enumerate(weight.parts):
            source = self._plan.binding.sources[part]
            windows = source.read(LOAD_WINDOW_BYTES)
            if overflows := sum(self.backend.load(weight, index, rows) for rows in windows):
                raise refusal(
                    "weight-overflow",
                    f"{source.tensor.name} does not fit in {self._plan.footprint.dtype}",
                    found=f"{overflows:,} values too large for it",
                    expected="values within its range",
                    fix=f"Use --dtype {source.tensor.dtype}.",
                )
