"""A model is a flat list of these ops, over named float32 buffers with a row for each token."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from firstlight.graph.cache import Cache, KVCache, LatentCache
from firstlight.graph.weights import Weight

T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int
    rows_per_token: int = 1


@dataclass(frozen=True)
class Embed:
    table: Weight
    out: Buffer
    scale: float = 1.0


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
    scale: float = 1.0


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
class LatentAttention:
    """Attention whose keys and values are `maps` times a cached latent.

    Each head of `queries`, and `latent` too, ends in the part that rope turns. A backend may fold
    `maps` into the queries and the output instead, working in `absorbed`.
    """

    queries: Buffer
    latent: Buffer
    angles: Buffer
    cache: LatentCache
    maps: Weight
    norm: Weight
    eps: float
    scale: float
    interleaved: bool  # rope turns neighbouring dimensions, not the two halves
    absorbed: Buffer
    out: Buffer


@dataclass(frozen=True)
class Routing:
    """Scores are a softmax or a sigmoid. Experts are chosen only from the `kept_groups` whose
    `group_best` highest scores add up to the most."""

    sigmoid: bool = False
    normalize: bool = False
    scale: float = 1.0
    groups: int = 1
    kept_groups: int = 1
    group_best: int = 1


@dataclass(frozen=True)
class Route:
    """A row of `out` gets the chosen experts and then their weights. `bias` only sways choice."""

    logits: Buffer
    routing: Routing
    bias: Weight | None
    out: Buffer


@dataclass(frozen=True)
class Experts:
    """Adds each row's weighted experts to `out`, working in `hidden` and `results`."""

    x: Buffer
    routes: Buffer
    gate_up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    hidden: Buffer
    results: Buffer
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
    scale: float = 1.0


Op = (
    Embed
    | Angles
    | Norm
    | Linear
    | Attention
    | LatentAttention
    | Route
    | Experts
    | KeepDrawn
    | Logits
)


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
    def caches(self) -> tuple[Cache, ...]:
        return tuple(op.cache for op in self.ops if isinstance(op, Attention | LatentAttention))

    @property
    def window(self) -> int | None:
        """How far back any layer looks, if they all stop somewhere."""
        windows = [cache.window for cache in self.caches if cache.window]
        return max(windows) if len(windows) == len(self.caches) else None

    def _each(self, kind: type[T]) -> Iterator[T]:
        for field in (field for op in self.ops for field in vars(op).values()):
            yield from (
                v for v in (field if type(field) is tuple else [field]) if isinstance(v, kind)
            )
