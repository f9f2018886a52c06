from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from firstlight.backends import create_backend
from firstlight.errors import FirstlightError, Problem, refusal
from firstlight.formats.convert import check_zero_tensors, read_weight
from firstlight.formats.dummy import dummy_rows
from firstlight.formats.lora import Adapter
from firstlight.formats.rows import Floats
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Drawn, View
from firstlight.graph.kinds import Dense, Kind
from firstlight.graph.weights import Weight

if TYPE_CHECKING:
    from firstlight.comm.links import Links
    from firstlight.planner import Plan
    from firstlight.planner.assignment import RankPlan


class Worker:
    """Without links it holds the whole model, and is the engine's runner."""

    depth = 1

    def __init__(self, plan: Plan | RankPlan, links: Links | None = None) -> None:
        self._plan, self._links = plan, links
        check_zero_tensors(plan.binding.contents)
        self.backend = create_backend(plan, links)
        # Only a card works while the host goes on.
        self._start = getattr(self.backend, "start", None)
        self.runs_ahead = self._start is not None
        for number, weight in enumerate(plan.graph.weights):
            self._load(weight, number)

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        if self._links is None:
            return self.backend.step(chunks)
        residual = self.backend.residual(sum(len(chunk.token_ids) for chunk in chunks))
        self._links.take_over(residual)
        drawn = self.backend.step(chunks)
        self._links.hand_on(residual)
        return drawn

    def start(self, chunks: list[Chunk]) -> Callable[[], list[Drawn]]:
        return self._start(chunks) if self._start else lambda: self.step(chunks)

    def encode(self, view: View) -> Floats:
        return self.backend.encode(view)

    def progress(self) -> int:
        return self.backend.progress()

    def on_failure(self, tell: Callable[[Problem], None]) -> None:
        """It can fail only within a step, which then raises."""

    def close(self) -> None:
        """Its memory and threads go when it does."""

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        slots = self._plan.adapter_slots
        assert slots
        self.backend.clear_adapter(slot)
        for weight in (op.weight for op in self._plan.graph.ops if isinstance(op, ops.Linear)):
            for delta in adapter.deltas.get(weight.parts[0].modules[0], ()):
                rows = delta.rows(weight, slots.rank)
                if unfit := self.backend.load_adapter(slot, weight, delta.part, *rows):
                    raise _overflow(delta.expand.name, Dense(self._plan.binding.dtype), unfit)

    def _load(self, weight: Weight, number: int) -> None:
        binding = self._plan.binding
        if binding.contents.source is None:
            windows = dummy_rows(weight, binding.kinds[weight], number)
        else:
            windows = read_weight(binding, weight, self._plan.footprint.threads)
        for part, first, rows in windows:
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
