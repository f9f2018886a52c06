"""Rewrites ops to one rank's share of their weights."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from firstlight.formats.binding import Held
from firstlight.graph.base import Shard
from firstlight.graph.ops import AllReduce, Buffer, Op
from firstlight.graph.weights import EXPERTS, HEADS, Declared, ExpertWeights, Part, Region, Weight
from firstlight.planner.partition import Holds


class OpSharder:
    """It knows no op but the all-reduce. Each of the others says how it shards."""

    def __init__(self, held: Holds, shard: Shard, residual: Buffer) -> None:
        self._whole, self._shard, self._residual = held, shard, residual
        self._sharded_weights: dict[Declared, Declared] = {}
        self.held: dict[Declared, list[Held]] = {}

    def shard(self, block: Sequence[Op]) -> tuple[Op, ...]:
        sharded = _narrowed([self._sharded(op) for op in _with_all_reduces(block)])
        return _without_idle(sharded, self._residual)

    def _sharded(self, op: Op) -> Op:
        declared = {name: own for name, own in vars(op).items() if isinstance(own, Declared)}
        weights: dict[str, Any] = {name: self._declared(own) for name, own in declared.items()}
        return replace(op, **weights).sharded(self._shard)

    def _part(self, part: Part) -> Part:
        if (split := part.split) is None:
            return part
        share = self._shard.units[split.group]
        first = share.start // split.shared_by
        units = -(-share.stop // split.shared_by) - first if share else 0
        shape = tuple(
            units * split.unit if a == split.axis else n for a, n in enumerate(part.shape)
        )
        region = part.region
        if shape != part.shape:
            region = region or Region(split.axis, 0, part.shape)
            region = replace(region, first=region.first + first * split.unit)
        return Part(part.modules, part.leaf, shape, split, part.fused, region, joined=part.joined)

    def _weight(self, weight: Weight) -> Weight:
        units = self._shard.units
        absorbed = weight.absorbed and replace(weight.absorbed, heads=len(units[HEADS]))
        return Weight(tuple(map(self._part, weight.parts)), weight.gated, weight.use, absorbed)

    def _declared(self, whole: Declared) -> Declared:
        if whole in self._sharded_weights:
            return self._sharded_weights[whole]
        runs, own = self._whole[whole], self._shard.units.get(EXPERTS)
        shard: Declared
        if isinstance(whole, Weight):
            shard = self._weight(whole)
            held = [runs[0]._replace(weight=shard)]
        elif own is None or len(whole) == 1:
            shard = ExpertWeights(self._weight(whole[0]), len(whole))
            held = [run._replace(weight=self._weight(run.weight)) for run in runs]
        else:
            first = own.start if own else 0
            shard = ExpertWeights(whole[first], len(own), first)
            spans = (
                range(max(r.experts.start, first) - first, min(r.experts.stop - first, len(own)))
                for r in runs
            )
            held = [
                run._replace(experts=span) for run, span in zip(runs, spans, strict=True) if span
            ]
        self._sharded_weights[whole], self.held[shard] = shard, held
        return shard


def _may_wait(total: Buffer, op: Op) -> bool:
    """Whether the op can run before `total` is reduced. There is only one partial buffer."""
    if total in op.inputs:
        return False
    return op.adds and op.writes == (total,) if op.is_partial else total not in op.writes


def _with_all_reduces(block: Sequence[Op]) -> Iterator[Op]:
    """Terms of a sum gather in a partial buffer, which is reduced before their sum is touched."""
    pending: AllReduce | None = None
    for op in block:
        if pending and not _may_wait(pending.out, op):
            yield pending
            pending = None
        if op.is_partial:
            [out] = op.writes
            partial = replace(out, name="partial sums", precise=True, partial=True)
            pending = pending or AllReduce(partial, out, op.adds)
            changes: dict[str, Any] = dict.fromkeys(op.WRITES, partial)
            yield replace(op, **changes)
        else:
            yield op
    if pending:
        yield pending


def _narrowed(block: list[Op]) -> list[Op]:
    """Gives each buffer the width that its ops now need."""
    widths: dict[Buffer, int] = {}
    for op in block:
        for buffer, width in op.widths():
            if widths.setdefault(buffer, width) != width:
                raise ValueError(f"{type(op).__name__} needs another share of {buffer.name}")
    narrow = {own: replace(own, width=width) for own, width in widths.items()}
    return [op.with_buffers(lambda own: narrow.get(own, own)) for op in block]


def _without_idle(block: list[Op], residual: Buffer) -> tuple[Op, ...]:
    """Drops the ops whose share is empty, and those that only fed them."""
    kept: list[Op] = []
    # What the block writes and never reads is for a later one.
    written = {own for op in block for own in op.writes}
    wanted = {residual} | written.difference(*(op.inputs for op in block))
    for op in reversed(block):
        if op.ON_EVERY_RANK or (not op.is_idle and wanted.intersection(op.writes)):
            kept.append(op)
            wanted = wanted.difference(op.writes).union(op.reads)
    return tuple(reversed(kept))
