"""Sizes for the layouts of csrc/layout.h. The extension refuses memory that does not fit them."""

from __future__ import annotations

from dataclasses import dataclass

from firstlight.footprints.base import COMMON_RESERVES, LOGIT_ROWS, round_up
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Graph
from firstlight.graph.weights import DTYPE_BYTES, Weight

LINE_BYTES = 64

# For each instruction set: the floats in a vector, and the output columns in a panel.
_SHAPES = {
    "avx512bf16": (16, 64),
    "avx512": (16, 64),
    "avx2": (8, 16),
    "neon": (4, 16),
    "scalar": (4, 8),
}
_WIDEST_VECTOR = 16
_BLOCK_ROWS, _BLOCK_COLUMNS, _BLOCK_DEPTH = 96, 256, 512
_ATTENTION_ROWS, _SEGMENT_KEYS = 48, 256


def row_bytes(width: int) -> int:
    """An odd number of cache lines, so that consecutive rows fall into different cache sets."""
    return (round_up(4 * width, LINE_BYTES) // LINE_BYTES | 1) * LINE_BYTES


@dataclass(frozen=True)
class CpuFootprint:
    dtype: str
    isa: str
    threads: int

    @property
    def lanes(self) -> int:
        return _SHAPES[self.isa][0]

    def describe(self) -> str:
        return f"cpu, {self.isa} kernels on {self.threads} thread{'s' * (self.threads > 1)}"

    def columns(self, weight: Weight) -> int:
        """A gated weight's halves alternate a vector at a time, so each is padded to one."""
        if weight.gated:
            return 2 * round_up(weight.shape[0] // 2, self.lanes)
        return weight.shape[0]

    def weight_bytes(self, weight: Weight) -> int:
        if not weight.is_matrix:
            return round_up(4 * self.columns(weight), LINE_BYTES)
        depth = round_up(weight.shape[1], 2 if self.dtype == "bfloat16" else 1)
        return (
            round_up(self.columns(weight), _SHAPES[self.isa][1]) * depth * DTYPE_BYTES[self.dtype]
        )

    def block_bytes(self, cache: KVCache) -> int:
        return cache.block_elements(value_align=_WIDEST_VECTOR) * DTYPE_BYTES[self.dtype]

    def activations(self, graph: Graph, tokens: int) -> dict[str, int]:
        sizes = {buffer.name: tokens * row_bytes(buffer.width) for buffer in graph.buffers}
        sizes["logits"] = min(tokens, LOGIT_ROWS) * row_bytes(graph.vocab_size)
        sizes["scratch"] = self.threads * _scratch_bytes(graph)
        return sizes

    def reserves(self) -> dict[str, int]:
        return dict(COMMON_RESERVES)


def _scratch_bytes(graph: Graph) -> int:
    """One thread's scratch: the most that any one kernel takes."""
    matmul = _BLOCK_ROWS * (4 * _BLOCK_COLUMNS + 2 * (_BLOCK_DEPTH + 32))
    head = round_up(max(cache.head_dim for cache in graph.caches), _WIDEST_VECTOR)
    attention = _ATTENTION_ROWS * (3 * 4 * head + (4 + 2) * _SEGMENT_KEYS)
    sampler = 2 * round_up(4 * graph.vocab_size, LINE_BYTES)
    return max(matmul, attention, sampler)
