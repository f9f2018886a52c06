"""Rewrites ops to one rank's share of their weights."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from firstlight.formats.binding import Held
from firstlight.graph import ops
from firstlight.graph.weights import Cut, Declared, ExpertWeights, Part, Weight
from firstlight.planner.dealing import EXPERTS, HEADS, VOCAB, Holds

_ON_EVERY_RANK = (ops.Sum, ops.Embed, ops.Angles, ops.Inject, ops.KeepDrawn, ops.Logits)


class Cutter:
    """What would be added to the residual goes to partial sums, which the ranks then add up.

    `vocab_ends` are where each rank's share of the vocabulary ends.
    """

    def __init__(
        self,
        held: Holds,
        shares: Mapping[str, range],
        residual: ops.Buffer,
        vocab_ends: Sequence[int],
    ) -> None:
        self._whole, self._shares, self._vocab_ends = held, shares, tuple(vocab_ends)
        self._residual, self._partial = residual, replace(residual, name="partial sums")
        self._cuts: dict[Declared, Any] = {}
        self.held: dict[Declared, list[Held]] = {}

    def cut(self, block: Sequence[ops.Op]) -> tuple[ops.Op, ...]:
        widths = dict(self._widths(block))
        rewritten: list[ops.Op] = []
        pending = None
        for op in block:
            if pending and getattr(op, "x", None) == self._residual:
                rewritten.append(pending)
                pending = None
            if getattr(op, "out", None) == self._residual:
                pending = ops.Sum(self._partial, self._residual, add=not isinstance(op, ops.Embed))
            rewritten.append(self._op(op, widths))
        return self._without_idle([*rewritten, pending] if pending else rewritten)

    def _part(self, part: Part) -> Part:
        if (split := part.split) is None:
            return part
        share = self._shares[split.group]
        first = share.start // split.shared_by
        units = -(-share.stop // split.shared_by) - first if share else 0
        shape = tuple(
            units * split.unit if a == split.axis else n for a, n in enumerate(part.shape)
        )
        cut = part.cut
        if shape != part.shape:
            cut = cut or Cut(split.axis, 0, part.shape)
            cut = replace(cut, first=cut.first + first * split.unit)
        return Part(part.modules, part.leaf, shape, split, part.fused, cut)

    def _weight(self, weight: Weight) -> Weight:
        absorbed = weight.absorbed and replace(weight.absorbed, heads=len(self._shares[HEADS]))
        return Weight(tuple(map(self._part, weight.parts)), weight.gated, weight.use, absorbed)

    def declared(self, whole: Declared) -> Any:
        if whole in self._cuts:
            return self._cuts[whole]
        runs, own = self._whole[whole], self._shares.get(EXPERTS)
        cut: Declared
        if isinstance(whole, Weight):
            cut = self._weight(whole)
            held = [runs[0]._replace(weight=cut)]
        elif own is None or len(whole) == 1:
            cut = ExpertWeights(self._weight(whole[0]), len(whole))
            held = [run._replace(weight=self._weight(run.weight)) for run in runs]
        else:
            first = own.start if own else 0
            cut = ExpertWeights(whole[first], len(own), first)
            spans = (
                range(max(r.experts.start, first) - first, min(r.experts.stop - first, len(own)))
                for r in runs
            )
            held = [
                run._replace(experts=span) for run, span in zip(runs, spans, strict=True) if span
            ]
        self._cuts[whole], self.held[cut] = cut, held
        return cut

    def _widths(self, block: Sequence[ops.Op]) -> Iterator[tuple[ops.Buffer, int]]:
        for op in block:
            if isinstance(op, ops.Linear):
                outputs, inputs = self.declared(op.weight).shape
                yield from ((op.x, inputs), (op.out, outputs // (1 + op.weight.gated)))
            elif isinstance(op, ops.Experts):
                yield op.hidden, self.declared(op.down)[0].shape[1]
            elif isinstance(op, ops.LatentAttention):
                yield op.absorbed, len(self._shares[HEADS]) * op.cache.head_dim

    def _op(self, op: ops.Op, widths: Mapping[ops.Buffer, int]) -> ops.Op:
        def buffer(whole: ops.Buffer) -> ops.Buffer:
            return replace(whole, width=widths.get(whole, whole.width))

        fields = dict(vars(op))
        for name, value in fields.items():
            if isinstance(value, Declared):
                fields[name] = self.declared(value)
            elif isinstance(value, ops.Buffer):
                fields[name] = (
                    self._partial if (name, value) == ("out", self._residual) else buffer(value)
                )
        match op:
            case ops.Embed():
                fields["first"] = self._shares[VOCAB].start
            case ops.Logits():
                fields["ends"] = self._vocab_ends
            case ops.KeepDrawn():
                fields["buffers"] = tuple(own for own in map(buffer, op.buffers) if own.width)
            case ops.Attention():
                heads = fields["heads"] = len(self._shares[HEADS])
                keys = -(-heads * op.cache.heads // op.heads)
                fields["cache"] = replace(op.cache, heads=keys)
            case ops.Linear(add=True):
                split = op.weight.parts[0].split
                if split and self._shares[split.group].start:
                    fields["bias"] = None  # only one of the partial sums has it
        return type(op)(**fields)

    def _without_idle(self, block: list[ops.Op]) -> tuple[ops.Op, ...]:
        """Drops the ops whose share is empty, and those that only fed them. Sums always stay."""
        kept: list[ops.Op] = []
        wanted: set[ops.Buffer] = set()
        for op in reversed(block):
            if isinstance(op, ops.Linear | ops.Experts) and op.out == self._partial:
                weights = (
                    [op.weight] if isinstance(op, ops.Linear) else [op.down[0]][: len(op.down)]
                )
                is_needed = any(math.prod(weight.shape) for weight in weights)
            elif isinstance(op, _ON_EVERY_RANK):
                is_needed = True
            else:
                is_needed = op.out in wanted
                wanted.discard(op.out)
            if is_needed:
                kept.append(op)
                wanted.update(
                    v for k, v in vars(op).items() if k != "out" and isinstance(v, ops.Buffer)
                )
        return tuple(reversed(kept))
