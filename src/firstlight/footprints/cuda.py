"""NVIDIA cards: exact arithmetic for weights and cache, and estimates for the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

from firstlight.footprints.base import LOGIT_ROWS, Holding, round_up
from firstlight.graph.cache import Cache
from firstlight.graph.kinds import DTYPE_BYTES, Dense, GroupedInt, Kind, group_count
from firstlight.graph.weights import Weight
from firstlight.hardware.gpu import Card

_MIB = 2**20
_ALIGNMENT = 256
# A 16-bit scale and a 16-bit zero for integers, or a float32 scale for FP8.
_GROUP_BYTES = 4


@dataclass(frozen=True)
class CudaFootprint:
    cache_dtype: str
    card: Card
    ranks: int
    captures_graphs: bool
    threads: int = 1

    def describe(self) -> str:
        return "cuda, compute capability {}.{}".format(*self.card.capability)

    def input_bits(self, kind: Kind) -> int | None:
        return None

    def weight_bytes(self, weight: Weight, kind: Kind) -> int:
        if isinstance(kind, Dense):
            return round_up(math.prod(weight.shape) * DTYPE_BYTES[kind.dtype], _ALIGNMENT)
        rows, depth = weight.shape
        bits, ordered = (kind.bits, kind.ordered) if isinstance(kind, GroupedInt) else (8, False)
        row = round_up(depth * bits, 32) // 8 + _GROUP_BYTES * group_count(depth, kind.group)
        return round_up(rows * row + 4 * depth * ordered, _ALIGNMENT)

    def block_bytes(self, cache: Cache) -> int:
        return cache.block_elements() * DTYPE_BYTES[self.cache_dtype]

    def activations(self, holding: Holding, tokens: int, length: int) -> dict[str, int]:
        sizes = {b.name: 4 * tokens * b.rows_per_token * b.width for b in holding.buffers}
        # The logits, and two working copies for the sampler.
        sizes["logits"] = 3 * 4 * min(tokens, LOGIT_ROWS) * holding.vocab_size
        return sizes

    def reserves(self, reading_bytes: int) -> dict[str, int]:
        """Sized from what public logs of PyTorch and vLLM report."""
        sizes = {"CUDA context": (820 if self.card.capability >= (9, 0) else 512) * _MIB}
        if self.ranks > 1:
            sizes["NCCL"] = (2048 if self.card.nvlink else 512) * _MIB
        if self.captures_graphs:
            sizes["CUDA graphs"] = 256 * _MIB
        return sizes
