"""Deals a model out among ranks in whole units, as evenly as they go. No size is refused."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate

from firstlight.footprints.base import Holding, Stock
from firstlight.formats.binding import Binding, Held
from firstlight.graph import ops
from firstlight.graph.adapters import AdapterSlots
from firstlight.graph.cache import Cache, KVCache
from firstlight.graph.kinds import GROUP_UNIT, Dense
from firstlight.graph.weights import Declared, ExpertWeights, Part, Use, Weight

# How many of each group's units a rank has.
Shares = Mapping[str, int]
_HEADS, _EXPERTS = "heads", "experts"


@dataclass(frozen=True)
class Ranks:
    """Rank r is in pipeline stage r // tensor."""

    tensor: int = 1
    pipeline: int = 1
    whole_experts: bool = False

    @property
    def count(self) -> int:
        return self.tensor * self.pipeline


def deal(count: int, ranks: int, unit: int = 1) -> list[int]:
    """Shares of `count` in whole `unit`s, largest first. The last one that has any may be short."""
    each, extra = divmod(-(-count // unit), ranks)
    ends = [min(count, unit * (each * rank + min(rank, extra))) for rank in range(ranks + 1)]
    return [ends[rank + 1] - ends[rank] for rank in range(ranks)]


def deal_heads(heads: int, ranks: int, per_key: int, step: int) -> list[int]:
    """A key head goes with its query heads. With too few key heads, ranks share those of one."""
    keys = heads // per_key
    if ranks <= keys or per_key % step:
        return deal(heads, ranks, math.lcm(per_key, step))
    return [share for sharing in deal(ranks, keys) for share in deal(per_key, sharing, step)]


def stage_layers(layers: int, stages: int) -> list[range]:
    """The first and last stages also hold the vocabulary, so they get an extra layer last."""
    counts = deal(layers, stages)
    if stages > 2:
        counts = [counts[-2], *counts[:-2], counts[-1]]
    ends = [0, *accumulate(counts)]
    return [range(ends[stage], ends[stage + 1]) for stage in range(stages)]


def cut(weight: Weight, shares: Shares) -> Weight:
    """The shape of a rank's share of a weight."""

    def cut_part(part: Part) -> Part:
        if (split := part.split) is None or split.group not in shares:
            return part
        shape = list(part.shape)
        shape[split.axis] = -(-shares[split.group] // split.shared_by) * split.unit
        return Part(part.modules, part.leaf, tuple(shape), split)

    absorbed = weight.absorbed and replace(weight.absorbed, heads=shares[_HEADS])
    return Weight(tuple(map(cut_part, weight.parts)), weight.gated, weight.use, absorbed)


@dataclass(frozen=True, eq=False)
class _Section:
    """A layer, or what comes before or after the layers. It stands for all that are like it."""

    own: tuple[ops.Op, ...]
    held: Mapping[Declared, list[Held]]

    def likeness(self) -> Hashable:
        weights = tuple(
            (tuple(part.shape for part in weight.parts), weight.use, experts, kind)
            for runs in self.held.values()
            for weight, experts, kind in runs
        )
        return weights, tuple(tuple(vars(cache).values()) for cache in ops.caches_in(self.own))

    def routed(self) -> Iterator[ops.Experts]:
        return (op for op in self.own if isinstance(op, ops.Experts))

    def is_dealt_whole(self, declared: Declared, ranks: Ranks) -> bool:
        return ranks.whole_experts and isinstance(declared, ExpertWeights) and len(declared) > 1

    def deal(self, ranks: Ranks) -> dict[str, list[int]]:
        counts: dict[str, int] = {}
        steps: dict[str, int] = {}
        per_key = 1
        for declared, runs in self.held.items():
            if isinstance(declared, ExpertWeights) and self.is_dealt_whole(declared, ranks):
                counts[_EXPERTS], steps[_EXPERTS] = len(declared), 1
                continue
            for weight, _, kind in runs:
                for part in weight.parts:
                    if (own := part.split) is None:
                        continue
                    counts[own.group] = part.shape[own.axis] // own.unit * own.shared_by
                    per_key = max(per_key, own.shared_by)
                    # Inputs that share a scale stay together.
                    cuts_groups = own.axis == 1 and not isinstance(kind, Dense)
                    inputs = (getattr(kind, "group", None) or GROUP_UNIT) if cuts_groups else 1
                    step = inputs // math.gcd(inputs, own.unit)
                    steps[own.group] = math.lcm(steps.get(own.group, 1), step)
        return {
            group: deal_heads(count, ranks.tensor, per_key, steps[group])
            if group == _HEADS
            else deal(count, ranks.tensor, steps[group])
            for group, count in counts.items()
        }

    def stock(self, ranks: Ranks, shares: Shares, first_expert: int) -> Iterator[Stock]:
        chosen = {
            w: op.hidden.rows_per_token for op in self.routed() for w in (op.gate_up, op.down)
        }
        linear = [op.weight for op in self.own if isinstance(op, ops.Linear)]
        unread = [op.table for op in self.own if isinstance(op, ops.Embed)]
        for declared, runs in self.held.items():
            whole = self.is_dealt_whole(declared, ranks)
            for weight, experts, kind in runs:
                if whole:
                    end = min(experts.stop, first_expert + shares[_EXPERTS])
                    count = max(0, end - max(experts.start, first_expert))
                else:
                    weight, count = cut(weight, shares), len(experts)
                read = float(declared not in unread and weight.use is not Use.TOWER)
                if isinstance(declared, ExpertWeights):
                    read = count * chosen[declared] / len(declared)
                if count and math.prod(weight.shape):
                    yield Stock(weight, kind, count, read, declared in linear)

    def buffers(self, ranks: Ranks, shares: Shares) -> Iterator[ops.Buffer]:
        widths = {buffer: buffer.width for buffer in ops.buffers_in(self.own)}
        for op in self.own:
            if isinstance(op, ops.Linear):
                outputs, widths[op.x] = cut(op.weight, shares).shape
                widths[op.out] = outputs // (1 + op.weight.gated)
            elif isinstance(op, ops.Experts) and not self.is_dealt_whole(op.down, ranks):
                widths[op.hidden] = cut(op.down[0], shares).shape[1]
            elif isinstance(op, ops.LatentAttention):
                widths[op.absorbed] = shares[_HEADS] * op.cache.head_dim
        return (replace(buffer, width=width) for buffer, width in widths.items() if width)

    def caches(self, shares: Shares) -> Iterator[Cache]:
        for op in self.own:
            if isinstance(op, ops.Attention) and shares[_HEADS]:
                heads = -(-shares[_HEADS] * op.cache.heads // op.heads)
                yield KVCache(heads, op.cache.head_dim, op.cache.window)
            elif isinstance(op, ops.LatentAttention) and shares[_HEADS]:
                yield op.cache  # every head reads the whole latent


@dataclass(frozen=True, eq=False)
class _Piece:
    """One rank's part of one section."""

    weights: list[Stock]
    caches: list[Cache]
    buffers: list[ops.Buffer]
    experts: int
    makes_logits: bool


class Dealer:
    """Its work grows with the kinds of layer and of share, not with the layers or the experts."""

    def __init__(self, graph: ops.Graph, binding: Binding) -> None:
        self._graph = graph

        def section(own: tuple[ops.Op, ...], *more: Weight) -> _Section:
            return _Section(own, {d: binding.held[d] for d in (*ops.declared_in(own), *more)})

        alike: dict[Hashable, _Section] = {}
        self._layers = [alike.setdefault(s.likeness(), s) for s in map(section, graph.layers)]
        self._opening, self._closing = section(graph.opening, *graph.tower), section(graph.closing)
        # In one stage, a tied table is held once, and read whole as the head.
        untied = {d: h for d, h in self._opening.held.items() if d not in self._closing.held}
        self._opening_beside_closing = _Section(graph.opening, untied)
        self.holdings = cache(self._holdings)

    def _holdings(self, ranks: Ranks) -> list[Holding]:
        """One for each rank. Ranks that hold alike get the same object."""
        piece_of = _cutter(ranks)
        gather = cache(lambda pieces: self._gather(dict(pieces), ranks))
        holdings = []
        for stage, layers in enumerate(stage_layers(len(self._layers), ranks.pipeline)):
            sections = [self._layers[layer] for layer in layers]
            if stage == 0:
                alone = ranks.pipeline == 1
                sections.insert(0, self._opening_beside_closing if alone else self._opening)
            if stage == ranks.pipeline - 1:
                sections.append(self._closing)
            for rank in range(ranks.tensor):
                pieces = Counter(piece_of(s, rank, turn) for turn, s in enumerate(sections))
                holdings.append(gather(frozenset(pieces.items())))
        return holdings

    def _gather(self, pieces: Mapping[_Piece, int], ranks: Ranks) -> Holding:
        graph = self._graph
        buffers = [buffer for piece in pieces for buffer in piece.buffers]
        if ranks.count > 1:
            buffers.append(ops.Buffer("exchanged", graph.hidden_size))
        return Holding(
            weights=tuple(
                replace(stock, count=stock.count * times, read=stock.read * times)
                for piece, times in pieces.items()
                for stock in piece.weights
            ),
            caches=[(own, times) for piece, times in pieces.items() for own in piece.caches],
            buffers=_widest(buffers),
            experts=max((piece.experts for piece in pieces), default=0),
            vocab_size=graph.vocab_size * any(piece.makes_logits for piece in pieces),
        )


def with_adapters(holding: Holding, slots: AdapterSlots, dtype: str) -> Holding:
    bases = [stock for stock in holding.weights if stock.takes_adapters]
    added = tuple(
        Stock(weight, Dense(dtype), slots.count * base.count, read=0.0)
        for base in bases
        for weight in slots.weights_beside(base.weight)
    )
    buffers = [buffer for base in bases for buffer in slots.buffers_for(base.weight)]
    return replace(
        holding, weights=holding.weights + added, buffers=_widest([*holding.buffers, *buffers])
    )


def _widest(buffers: Iterable[ops.Buffer]) -> tuple[ops.Buffer, ...]:
    ordered = sorted(buffers, key=lambda buffer: (buffer.name, buffer.width))
    return tuple({buffer.name: buffer for buffer in ordered}.values())


def _cutter(ranks: Ranks) -> Callable[[_Section, int, int], _Piece]:
    dealt = cache(lambda section: section.deal(ranks))
    moves = cache(lambda section: [_move(group, d) for group, d in dealt(section).items()])

    @cache
    def piece(section: _Section, sizes: tuple[int, ...], first_expert: int) -> _Piece:
        shares = dict(zip(dealt(section), sizes, strict=True))
        return _Piece(
            list(section.stock(ranks, shares, first_expert)),
            list(section.caches(shares)),
            list(section.buffers(ranks, shares)),
            max((len(op.down) for op in section.routed()), default=0),
            any(isinstance(op, ops.Logits) for op in section.own),
        )

    def piece_of(section: _Section, rank: int, turn: int) -> _Piece:
        groups = dealt(section)
        places = {
            g: (rank + turn * m) % ranks.tensor for g, m in zip(groups, moves(section), strict=True)
        }
        # Which experts they are matters only where they are not all held alike.
        mixed = _EXPERTS in groups and any(len(runs) > 1 for runs in section.held.values())
        first_expert = sum(groups[_EXPERTS][: places[_EXPERTS]]) if mixed else 0
        return piece(section, tuple(groups[g][place] for g, place in places.items()), first_expert)

    return piece_of


def _move(group: str, shares: Sequence[int]) -> int:
    """How far the shares move round from one layer to the next, so that all ranks take turns at
    the larger ones. Heads stay, so that a rank's cache has one shape."""
    return 0 if group == _HEADS else shares.count(shares[0])
