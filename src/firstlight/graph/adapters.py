"""The place that a LoRA adapter takes beside a linear op's weight."""

from __future__ import annotations

from dataclasses import dataclass

from firstlight.graph.ops import Buffer
from firstlight.graph.weights import Part, Weight

_WIDEST_VECTOR = 16


@dataclass(frozen=True)
class AdapterSlots:
    count: int
    rank: int

    def weights_beside(self, weight: Weight) -> tuple[Weight, Weight]:
        """One that shrinks the input to `rank` numbers for each part, and one that expands those.

        A part's rows of the second are zero but for its own columns, so two products serve all.
        """
        width = self.rank * len(weight.parts)
        shrink = [Part(p.modules, "lora_A", (self.rank, p.shape[1])) for p in weight.parts]
        expand = [Part(p.modules, "lora_B", (p.shape[0], width)) for p in weight.parts]
        return Weight(tuple(shrink)), Weight(tuple(expand), weight.gated)

    def buffers_for(self, weight: Weight) -> tuple[Buffer, Buffer]:
        """For the two products. A gated weight's halves may each be padded to a vector."""
        outputs = weight.shape[0] + 2 * _WIDEST_VECTOR * weight.gated
        return Buffer("shrunk", self.rank * len(weight.parts)), Buffer("expanded", outputs)
