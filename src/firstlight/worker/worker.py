from __future__ import annotations

from firstlight.backends import create_backend
from firstlight.errors import refusal
from firstlight.formats.convert import check_zero_tensors, read_weight
from firstlight.graph.batch import Chunk, Drawn
from firstlight.graph.kinds import Dense
from firstlight.graph.weights import Weight
from firstlight.planner import Plan


class Worker:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        check_zero_tensors(plan.binding)
        self.backend = create_backend(plan)
        for weight in plan.graph.weights:
            self._load(weight)

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        return self.backend.step(chunks)

    def _load(self, weight: Weight) -> None:
        binding = self._plan.binding
        for part, first, rows in read_weight(binding, weight, self._plan.footprint.threads):
            if unfit := self.backend.load(weight, part, first, rows):
                kind = binding.kinds[weight]
                is_half = kind == Dense("float16")
                raise refusal(
                    "weight-overflow",
                    f"{binding.sources[weight.parts[part]].name} does not fit in {kind}",
                    found=f"{unfit:,} values that are too large or not numbers",
                    expected="values within its range",
                    fix="Use --dtype bfloat16."
                    if is_half
                    else "Download or export the model again.",
                )
