"""A model is a flat list of these ops, over named float32 buffers with a row for each token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from firstlight.graph.cache import KVCache
from firstlight.graph.weights import Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int


@dataclass(frozen=True)
class Embed:
    table: Weight
    out: Buffer


@dataclass(frozen=True)
class Angles:
    """Each row gets `scale` times the cosines, then the sines, of its position times `frequencies`.

    Frequency i takes the position on axis `axes[i]`. Text has one position on all three axes.
    """

    frequencies: tuple[float, ...]
    axes: tuple[int, ...]
    scale: float
    out: Buffer


@dataclass(frozen=True)
class Norm:
    """Root-mean-square norm."""

    x: Buffer
    weight: Weight
    eps: float
    out: Buffer


@dataclass(frozen=True)
class Linear:
    """With a gated weight, the result is silu(gate) * up. With `add`, it is added to `out`."""

    x: Buffer
    weight: Weight
    bias: Weight | None
    out: Buffer
    add: bool = False


@dataclass(frozen=True)
class Attention:
    """Norms each query and key head if asked, rotates them, caches, and attends causally.

    `qkv` holds the query heads, the key heads and the value heads, and is overwritten.
    """

    qkv: Buffer
    angles: Buffer
    heads: int
    cache: KVCache
    scale: float
    query_norm: Weight | None
    key_norm: Weight | None
    eps: float
    out: Buffer


@dataclass(frozen=True)
class KeepDrawn:
    """Drops the rows that no token is drawn from. Later ops see only those that remain."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Logits:
    """Projects each remaining row onto the vocabulary, and makes its draw."""

    x: Buffer
    weight: Weight


Op = Embed | Angles | Norm | Linear | Attention | KeepDrawn | Logits


@dataclass(frozen=True)
class Graph:
    ops: tuple[Op, ...]
    vocab_size: int
    hidden_size: int
    max_positions: int
    # Patterns for stored tensors that the model has no use for, each with the reason.
    unused: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(self._each(Weight)))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(self._each(Buffer)))

    @cached_property
    def caches(self) -> tuple[KVCache, ...]:
        return tuple(self._each(KVCache))

    @property
    def window(self) -> int | None:
        """How far back any layer looks, if they all stop somewhere."""
        windows = [cache.window for cache in self.caches if cache.window]
        return max(windows) if len(windows) == len(self.caches) else None

    def _each(self, kind: type[T]) -> Iterator[T]:
        return (value for op in self.ops for value in vars(op).values() if isinstance(value, kind))
