"""The GPU kernels' tiles, and the shared memory that each needs. Nothing is tuned at start.

Each list is in order of preference, and a GPU gets the first that it has room for. The needs are
upper bounds, which a test holds against the compiler for every architecture.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from firstlight.graph.cache import Cache, LatentCache
from firstlight.graph.kinds import Dense, Kind

_KIB = 1024
# What a block may opt in to, by compute capability. Any other gets the least.
_SHARED_BYTES = {(8, 0): 163 * _KIB, (9, 0): 227 * _KIB, (10, 0): 227 * _KIB}
_LEAST_SHARED_BYTES = 99 * _KIB
_BOOKKEEPING_BYTES = 2 * _KIB
# The kernels that only reduce along a row need no more than this, however many experts there are.
ROWWISE_SHARED_BYTES = 32 * _KIB
# The fewest rows that tensor cores take.
LEAST_ROWS = 16
# Decoding splits its keys until it has about this many blocks: two for each multiprocessor.
ATTENTION_BLOCKS = 256
MOST_KEY_SPLITS = 32


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # outputs of a product, or keys
    depth: int
    warps: int
    stages: int
    shared_bytes: int

    @property
    def options(self) -> dict[str, int]:
        """Left to itself, the assembler spills a few registers to fit one more block."""
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": 255}


def shared_limit(capability: tuple[int, int]) -> int:
    return _SHARED_BYTES.get(capability, _LEAST_SHARED_BYTES)


def power_of_two(count: int, least: int = 1) -> int:
    return max(least, 1 << (count - 1).bit_length())


def _first_that_fits(tiles: list[Tile], capability: tuple[int, int]) -> Tile:
    """The smallest if none does, for the planner to refuse."""
    return next((t for t in tiles if t.shared_bytes <= shared_limit(capability)), tiles[-1])


def stack_rows(few_rows: bool) -> int:
    """Pairs are cut into tiles once, for all of a layer's stacks of experts."""
    return LEAST_ROWS if few_rows else 64


def matmul_tile(kind: Kind, few_rows: bool, stacked: bool, capability: tuple[int, int]) -> Tile:
    """Few rows are bound by reading the weights, so they get narrow tiles and many of them."""
    group = 0 if isinstance(kind, Dense) else kind.group or 0

    def tile(rows: int, columns: int, depth: int, warps: int, stages: int) -> Tile:
        depth = math.gcd(depth, group)  # a step has one scale for each column
        operands = 2 * depth * (rows + columns) * stages
        need = max(operands, 4 * rows * columns) + _BOOKKEEPING_BYTES
        return Tile(rows, columns, depth, warps, stages, need)

    rows = stack_rows(few_rows) if stacked or few_rows else 128
    shapes = [(rows, 64, 128, 4, 3)] if few_rows else [(rows, 128, 64, 8, 3), (rows, 128, 64, 8, 1)]
    return _first_that_fits([tile(*shape) for shape in shapes], capability)


def value_width(cache: Cache) -> int:
    return cache.rank if isinstance(cache, LatentCache) else cache.head_dim


def attention_tile(cache: Cache, decoding: bool, capability: tuple[int, int]) -> Tile:
    depth = power_of_two(value_width(cache), 16)
    is_latent = isinstance(cache, LatentCache)
    rotated = power_of_two(cache.rope_dim, 16) if isinstance(cache, LatentCache) else 0

    def tile(rows: int, keys: int, stages: int) -> Tile:
        entry = depth + rotated if is_latent else 2 * depth
        # Even unpipelined, keys and values each get a copy in the layout of their own product.
        need = 2 * (rows * (depth + rotated + keys) + keys * entry * max(stages, 1 + is_latent))
        warps = 8 if (rows + keys) * depth >= 128 * 128 else 4
        return Tile(rows, keys, depth, warps, stages, need + _BOOKKEEPING_BYTES)

    # The sums of a tile's rows stay in registers.
    most_rows = LEAST_ROWS if decoding else max(LEAST_ROWS, min(128, 128 * 128 // depth))
    keys = 64 if depth <= 128 else 32
    shapes = [(most_rows, keys, 2), (min(most_rows, 64), keys, 2), (min(most_rows, 64), 32, 2)]
    shapes += [(min(most_rows, 32), 32, 2), (LEAST_ROWS, 32, 1), (LEAST_ROWS, 16, 1)]
    return _first_that_fits([tile(*shape) for shape in shapes], capability)
