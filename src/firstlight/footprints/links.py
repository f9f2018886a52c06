"""The memory through which a stage's ranks exchange rows, as csrc/exchange.h lays it out."""

from __future__ import annotations

from firstlight.footprints.base import round_up
from firstlight.graph.ops import Graph

ARRIVAL_BYTES = 64
# A round's rows then stay in the second-level cache.
_SLOT_BYTES = 2**18


def exchange_bytes(graph: Graph, ranks: int) -> int:
    in_vision = graph.vision.graph.hidden_size if graph.vision else 0
    summed = max(op.writes[0].width for op in graph.ops if op.is_partial)
    widest_row = max(summed, in_vision, round_up(-(-graph.vocab_size // ranks), 8))
    return ranks * (ARRIVAL_BYTES + 2 * max(_SLOT_BYTES, round_up(4 * widest_row, 64)))
