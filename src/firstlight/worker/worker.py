from __future__ import annotations

from firstlight.backends import create_backend
from firstlight.errors import FirstlightError, refusal
from firstlight.formats.convert import check_zero_tensors, read_weight
from firstlight.formats.lora import Adapter
from firstlight.graph.batch import Chunk, Drawn
from firstlight.graph.kinds import Dense, Kind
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

    def progress(self) -> int:
        return self.backend.progress()

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        slots = self._plan.adapter_slots
        assert slots
        self.backend.clear_adapter(slot)
        for weight, deltas in adapter.deltas.items():
            for delta in deltas:
                rows = delta.rows(slots.rank, len(weight.parts))
                if unfit := self.backend.load_adapter(slot, weight, delta.part, *rows):
                    raise _overflow(delta.expand.name, Dense(self._plan.binding.dtype), unfit)

    def _load(self, weight: Weight) -> None:
        binding = self._plan.binding
        for part, first, rows in read_weight(binding, weight, self._plan.footprint.threads):
            if unfit := self.backend.load(weight, part, first, rows):
                name = binding.sources[weight.parts[part]].name
                raise _overflow(name, binding.kinds[weight], unfit)


def _overflow(name: str, kind: Kind, count: int) -> FirstlightError:
    is_half = kind == Dense("float16")
    return refusal(
        "weight-overflow",
        f"{name} does not fit in {kind}",
        found=f"{count:,} values that are too large or not numbers",
        expected="values within its range",
        fix="Use --dtype bfloat16." if is_half else "Download or export the model again.",
    )
