"""The reference backend keeps weights and cache unpadded, and lets PyTorch allocate the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass

from firstlight.footprints.base import COMMON_RESERVES
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Graph
from firstlight.graph.weights import DTYPE_BYTES, Weight


@dataclass(frozen=True)
class ReferenceFootprint:
    dtype: str

    def describe(self) -> str:
        return "reference, plain PyTorch"

    def weight_bytes(self, weight: Weight) -> int:
        return math.prod(weight.shape) * (DTYPE_BYTES[self.dtype] if weight.is_matrix else 4)

    def block_bytes(self, cache: KVCache) -> int:
        return cache.block_elements() * DTYPE_BYTES[self.dtype]

    def activations(self, graph: Graph, tokens: int) -> dict[str, int]:
        sizes = {buffer.name: 4 * tokens * buffer.width for buffer in graph.buffers}
        largest = max(math.prod(weight.shape) for weight in graph.weights)
        # An op widens its weight to float32, and holds a few copies of its output at once.
        sizes["temporaries"] = 4 * largest + 4 * max(sizes.values())
        return sizes

    def reserves(self) -> dict[str, int]:
        return {**COMMON_RESERVES, "PyTorch": 512 * 2**20}
