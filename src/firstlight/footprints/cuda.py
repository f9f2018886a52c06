"""Sizes on an NVIDIA GPU: exact for what the backend allocates, and allowances for the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from firstlight.footprints import tiles
from firstlight.footprints.base import RankShard, round_up
from firstlight.footprints.features import COMMON_FEATURES
from firstlight.graph.batch import MOST_SAVES
from firstlight.graph.cache import Cache, blocks_for
from firstlight.graph.kinds import DTYPE_BYTES, FP8, INT4, INT8, Dense, Kind
from firstlight.graph.weights import Weight
from firstlight.hardware.gpu import Gpu

_MIB = 2**20
ALIGNMENT = 256
# Logits are made this many rows at a time, and filtered this many.
LOGIT_ROWS = 256
SAMPLER_ROWS = 16
# For each row: its token, the sample that it follows, three positions and its adapter.
ROW_FIELDS = 6
# For each chunk: its first row, the position of that row, its state slot and its saves.
CHUNK_FIELDS = 3 + 2 * MOST_SAVES
# What PyTorch's own ops may hold at once on a GPU that has no Triton path.
TORCH_OPS_BYTES = 512 * _MIB


def matmul_bits(kind: Kind) -> int:
    """The BITS by which the matmul kernel knows a kind."""
    if isinstance(kind, Dense):
        return 16
    return kind.kernel({INT4: 4, INT8: 8, FP8: 0}, "The cuda backend")


@dataclass(frozen=True)
class CudaFootprint:
    features: ClassVar[frozenset[str]] = COMMON_FEATURES

    cache_dtype: str
    dtype: str
    gpu: Gpu
    ranks: int
    sequences: int
    eager: bool
    threads: int = 4  # that quantise weights as they load

    @property
    def uses_triton(self) -> bool:
        """On older GPUs it has no tensor cores."""
        return self.gpu.capability >= (8, 0)

    @property
    def captures_graphs(self) -> bool:
        return self.uses_triton and not self.eager

    def describe(self) -> str:
        kernels = "Triton" if self.uses_triton else "PyTorch's ops"
        return "cuda, {} for sm_{}{}".format(kernels, *self.gpu.capability)

    def input_bits(self, kind: Kind) -> int | None:
        return None

    def matrix_parts(self, weight: Weight, kind: Kind) -> tuple[int, int, int]:
        """The bytes of its values, of a word for each group, and of its order of inputs."""
        if isinstance(kind, Dense):
            return round_up(math.prod(weight.shape) * DTYPE_BYTES[kind.dtype], ALIGNMENT), 0, 0
        rows, depth = weight.shape
        matmul_bits(kind)  # the plan refuses what has no kernel
        codes, words = round_up(kind.code_bytes(depth), 4), kind.scale_bytes(depth)
        sizes = (rows * codes, rows * words, 4 * depth * kind.ordered)
        a, b, c = (round_up(size, ALIGNMENT) for size in sizes)
        return a, b, c

    def weight_bytes(self, weight: Weight, kind: Kind) -> int:
        return sum(self.matrix_parts(weight, kind))

    def block_bytes(self, cache: Cache) -> int:
        return cache.block_elements() * DTYPE_BYTES[self.cache_dtype]

    def activations(self, shard: RankShard, tokens: int, length: int) -> dict[str, int]:
        # An adapter's product is added in place.
        buffers = [buffer for buffer in shard.buffers if buffer.name != "expanded"]
        sizes = {b.name: b.rows(tokens) * b.width * (4 if b.precise else 2) for b in buffers}
        hidden = max(buffer.width for buffer in buffers if buffer.name == "residual")
        pairs, chunks = tokens * max(b.rows_per_token for b in buffers), min(tokens, self.sequences)
        values = max((tiles.value_width(cache) for cache, _ in shard.caches), default=0)
        logits = 4 * min(tokens, LOGIT_ROWS) * shard.vocab_size
        channels = max((state.channels for state, _ in shard.states), default=0)
        # For each cache group, a row has its place, and a chunk its table and where that begins.
        groups = len({cache.group for cache, _ in shard.caches})
        by_row, by_chunk = ROW_FIELDS + groups, CHUNK_FIELDS + groups * (1 + blocks_for(length))
        sizes |= {
            "products": tokens * max(4 * hidden, 4 * channels, 2 * shard.ungated_width),
            "step": 4 * (by_row * (tokens + 4) + by_chunk * (chunks + 4)),
            "sampled": 4 * tokens,
            # For each pair, its place when sorted; and at most one tile of three numbers.
            "expert groups": 4 * 4 * (pairs + 1),
            "adapter groups": 4 * 4 * (tokens + 1),
            "split keys": 4 * tiles.ATTENTION_BLOCKS * tiles.LEAST_ROWS * (values + 1),
            "logits": logits,
        }
        if logits and self.ranks > 1:  # one rank's share, and then all the shares
            sizes["gathered"] = 2 * logits + 4 * LOGIT_ROWS * 32 * self.ranks
        return {name: round_up(size, ALIGNMENT) for name, size in sizes.items()}

    def reserves(self, reading_bytes: int) -> dict[str, int]:
        """The first three are sized from what public logs of PyTorch and vLLM report."""
        sizes = {"CUDA context": (820 if self.gpu.capability >= (9, 0) else 512) * _MIB}
        if self.ranks > 1:
            sizes["NCCL"] = (2048 if self.gpu.nvlink else 512) * _MIB
        if self.captures_graphs:
            sizes["CUDA graphs"] = 256 * _MIB
        # cuBLAS's workspace, the sampler's sort, and the window that is being loaded.
        sizes["PyTorch"] = 256 * _MIB if self.uses_triton else TORCH_OPS_BYTES
        return sizes
