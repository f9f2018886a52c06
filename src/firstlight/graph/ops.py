"""A model is a flat list of these ops, over named buffers with a row for each token."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from firstlight.graph.cache import Cache, KVCache, LatentCache, RecurrentState
from firstlight.graph.weights import Declared, ExpertWeights, Weight


@dataclass(frozen=True)
class Buffer:
    name: str
    width: int
    rows_per_token: int = 1
    # It stays in float32 even on a backend whose other activations have 16 bits.
    precise: bool = False
    folds: int = 1  # how many tokens share a row

    def rows(self, tokens: int) -> int:
        return tokens * self.rows_per_token // self.folds


@dataclass(frozen=True)
class Embed:
    """The table has the tokens from `first` onwards. Any other token's row is left as it is."""

    table: Weight
    out: Buffer
    scale: float = 1.0
    first: int = 0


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
    """Root-mean-square norm. With a `bias` it is a layer norm, which takes the mean off first.

    It multiplies by `offset` plus the weight. With `add`, the result is added to `out`.
    """

    x: Buffer
    weight: Weight
    eps: float
    out: Buffer
    bias: Weight | None = None
    offset: float = 0.0
    add: bool = False


@dataclass(frozen=True)
class Linear:
    """The result is activation((x @ weight + bias) * scale), and with `add` is added to `out`.

    With a gated weight it is activation(gate) * up, and there no activation means SiLU.
    """

    x: Buffer
    weight: Weight
    bias: Weight | None
    out: Buffer
    add: bool = False
    scale: float = 1.0
    activation: Literal["gelu", "gelu_tanh"] | None = None


@dataclass(frozen=True)
class Interpolate:
    """Adds a weighted sum of the table's rows. A row of `taps` has their numbers, then weights."""

    table: Weight
    taps: Buffer
    out: Buffer


@dataclass(frozen=True)
class Fold:
    """Lays each run of `out.folds` rows end to end."""

    x: Buffer
    out: Buffer


@dataclass(frozen=True)
class Inject:
    """Where a token's embedding was given, adds to its row what was given from that column on."""

    x: Buffer
    first_column: int


@dataclass(frozen=True)
class Attention:
    """Norms each query and key head if asked, rotates them, caches, and attends.

    `qkv` holds the query heads, the key heads and the value heads, and is overwritten. Rope turns
    the first `angles.width` dimensions of a head, by halves. The norms multiply by `norm_offset`
    plus their weights. If it is `gated`, each query head is followed by as many gates, and the
    head's output is multiplied by their sigmoids.
    """

    qkv: Buffer
    angles: Buffer | None
    heads: int
    cache: KVCache
    scale: float
    query_norm: Weight | None
    key_norm: Weight | None
    eps: float
    out: Buffer
    norm_offset: float = 0.0
    gated: bool = False


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: linear attention whose memory is a matrix S for each value head.

    `qkvz` holds the queries, keys, values and output gates, and `ba` a b and an a for each value
    head. Both are overwritten. Each has all heads' parts one after another; or if `interleaved`,
    key head by key head. Value head j uses key head j // (value_heads / key_heads).

    Queries, keys and values pass the causal `filter`, whose channels are in that order either way,
    and SiLU. Queries and keys get unit length, and queries are divided by the root of `key_dim`.
    Then S *= exp(-exp(decay_log) * softplus(a + step_bias)), and S += sigmoid(b) k (v - S'k)'.
    The output is S'q, normed by head with the plain weight `norm`, times SiLU(z).
    """

    qkvz: Buffer
    ba: Buffer
    state: RecurrentState
    filter: Weight
    decay_log: Weight
    step_bias: Weight
    norm: Weight
    eps: float
    interleaved: bool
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
    """Adds each row's weighted experts to `out`, working in `hidden` and `results`.

    Routes choose `among` so many experts, of which this op may have only some.
    """

    x: Buffer
    routes: Buffer
    gate_up: ExpertWeights
    down: ExpertWeights
    hidden: Buffer
    results: Buffer
    out: Buffer
    among: int


@dataclass(frozen=True)
class Sum:
    """Puts in `out`, or with `add` adds to it, the sum of `x` over a stage's ranks. Zeroes `x`."""

    x: Buffer
    out: Buffer
    add: bool


@dataclass(frozen=True)
class KeepDrawn:
    """Drops the rows that no token is drawn from. Later ops see only those that remain."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True)
class Logits:
    """Projects each remaining row onto the vocabulary, and makes its draw.

    Under a split, each rank has the vocabulary up to its one of `ends`, and the first rank draws.
    """

    x: Buffer
    weight: Weight
    scale: float = 1.0
    ends: tuple[int, ...] = ()


Op = (
    Embed
    | Angles
    | Norm
    | Linear
    | Interpolate
    | Fold
    | Inject
    | Attention
    | LatentAttention
    | DeltaNet
    | Route
    | Experts
    | Sum
    | KeepDrawn
    | Logits
)


def _each(ops: Iterable[Op], kind: Any) -> tuple[Any, ...]:
    fields = (field for op in ops for field in vars(op).values())
    return tuple(dict.fromkeys(field for field in fields if isinstance(field, kind)))


def declared_in(ops: Iterable[Op]) -> tuple[Declared, ...]:
    return _each(ops, Declared)


def buffers_in(ops: Iterable[Op]) -> tuple[Buffer, ...]:
    return _each(ops, Buffer)


def caches_in(ops: Iterable[Op]) -> tuple[Cache, ...]:
    return _each(ops, Cache)


@dataclass(frozen=True)
class Graph:
    opening: tuple[Op, ...]
    layers: tuple[tuple[Op, ...], ...]
    closing: tuple[Op, ...]
    vocab_size: int
    residual: Buffer  # all that passes from one layer to the next
    max_positions: int
    tower: Tower | None = None
    # Patterns for stored tensors that the model has no use for, each with the reason.
    unused: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def hidden_size(self) -> int:
        return self.residual.width

    @property
    def given_width(self) -> int:
        """Of the embeddings that a chunk may bring."""
        return sum(own.width for own in self.tower.features) if self.tower else self.hidden_size

    @cached_property
    def ops(self) -> tuple[Op, ...]:
        return (*self.opening, *(op for layer in self.layers for op in layer), *self.closing)

    @cached_property
    def declared(self) -> tuple[Declared, ...]:
        return declared_in(self.ops) + (self.tower.graph.declared if self.tower else ())

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(w for d in self.declared for w in (d if isinstance(d, ExpertWeights) else [d]))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return buffers_in(self.ops)

    @cached_property
    def caches(self) -> tuple[Cache, ...]:
        return caches_in(self.ops)

    @cached_property
    def states(self) -> tuple[RecurrentState, ...]:
        return _each(self.ops, RecurrentState)

    @cached_property
    def window(self) -> int | None:
        """How far back any layer looks, if they all stop somewhere."""
        windows = [cache.window for cache in self.caches if cache.window]
        return max(windows) if len(windows) == len(self.caches) else None


@dataclass(frozen=True)
class Tower:
    """Turns one view of a picture into embeddings. Its graph's tokens are the view's patches.

    They come in squares of `merge` by `merge`, each of which becomes one token of the prompt. The
    graph finds `pixels` and `taps` filled in, and leaves `features`, to be laid side by side.
    """

    graph: Graph
    pixels: Buffer
    taps: Buffer
    features: tuple[Buffer, ...]
    patch: int  # its side, in pixels
    merge: int
    side: int  # of the table of positions, in patches
    placeholder: int  # the token that stands for a feature
    # It takes only tiles of the table's size, and their tokens have positions as text does.
    is_tiled: bool
