"""Recurrent layers in PyTorch's ops, which take a stretch of tokens in a few products."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu, softplus

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.cache import StateSlots
from firstlight.graph import ops
from firstlight.graph.batch import Chunk
from firstlight.graph.cache import RecurrentState

Tensor = torch.Tensor

_STRETCH = 64


def recurrent(
    op: ops.DeltaNet | ops.StateSpace,
    qkvz: Tensor,
    ba: Tensor,
    weights: Sequence[Any],
    batch: Batch,
    slots: StateSlots,
    out: Tensor,
    most_elements: int,
) -> None:
    def advance(qkvz: Tensor, ba: Tensor, matrices: Tensor, history: Tensor) -> Tensor:
        return _advance(op, qkvz, ba, weights, matrices, history)

    _by_stretches(advance, op.state, qkvz, ba, batch, slots, out, most_elements)


def gated_filter(
    op: ops.GatedFilter,
    x: Tensor,
    weights: Sequence[Any],
    batch: Batch,
    slots: StateSlots,
    out: Tensor,
    most_elements: int,
) -> None:
    def advance(ub: Tensor, c: Tensor, _: Tensor, history: Tensor) -> Tensor:
        return _filter(torch.mul(*ub.float().chunk(2, dim=2)), history, *weights) * c

    ub, c = x.tensor_split([2 * out.shape[1]], dim=1)
    _by_stretches(advance, op.state, ub, c, batch, slots, out, most_elements)


def by_windows(
    make: Callable[[Tensor], Tensor],
    kind: RecurrentState,
    x: Tensor,
    batch: Batch,
    slots: StateSlots,
    out: Tensor,
    most_elements: int,
) -> Tensor:
    """Fills `out` by `make`, which gets the latest inputs as [sequence, token, channel, tap]."""

    def advance(own: Tensor, _: Tensor, __: Tensor, history: Tensor) -> Tensor:
        inputs = torch.cat([history, own.float()], dim=1)
        history.copy_(inputs[:, own.shape[1] :])
        return make(inputs.unfold(1, kind.taps, 1))

    _by_stretches(advance, kind, x, x, batch, slots, out, most_elements)
    return out


def _by_stretches(
    advance: Callable[..., Tensor],
    kind: RecurrentState,
    qkvz: Tensor,
    ba: Tensor,
    batch: Batch,
    slots: StateSlots,
    out: Tensor,
    most_elements: int,
) -> None:
    first_row, size = 0, max(kind.size // 4, _STRETCH * qkvz.shape[1])
    for own in _alike(batch.source, max(1, most_elements // size)):
        chunk, count = batch.source[own.start], own.stop - own.start
        tokens, stops = len(chunk.token_ids), [stop for stop, _ in chunk.saves]
        rows = slice(first_row, first_row := first_row + count * tokens)
        given, gates, results = (x[rows].unflatten(0, (count, tokens)) for x in (qkvz, ba, out))
        state = [
            x.new_zeros(count, *x.shape[1:]) if chunk.state is None else x[batch.states[own]]
            for x in slots
        ]
        for begin, end in pairwise([0, *sorted({*range(0, tokens, _STRETCH), *stops, tokens})]):
            if begin < end:
                part = slice(begin, end)
                results[:, part] = advance(given[:, part], gates[:, part], *state)
            for save in (number for number, stop in enumerate(stops) if stop == end):
                for held, latest in zip(slots, state, strict=True):
                    held[batch.saves[own, save, 1]] = latest


def _alike(chunks: list[Chunk], most: int) -> Iterator[slice]:
    """Runs of chunks that differ only in their tokens and slots."""
    first = 0
    for _, run in groupby(
        chunks, lambda c: (len(c.token_ids), c.state is None, [stop for stop, _ in c.saves])
    ):
        end = first + len(list(run))
        yield from (slice(at, min(end, at + most)) for at in range(first, end, most))
        first = end


def _filter(x: Tensor, history: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    inputs, tokens = torch.cat([history, x], dim=1), x.shape[1]
    history.copy_(inputs[:, tokens:])
    mixed = torch.zeros_like(x)
    for tap in range(taps.shape[1]):
        mixed.addcmul_(inputs[:, tap : tap + tokens], taps[:, tap])
    return mixed if bias is None else mixed.add_(bias)


def _advance(
    op: ops.DeltaNet | ops.StateSpace,
    qkvz: Tensor,
    ba: Tensor,
    weights: Sequence[Any],
    matrices: Tensor,
    history: Tensor,
) -> Tensor:
    """`qkvz` and `ba` are [sequence, token, column]. The last two are updated in place."""
    state, (taps, bias, decay_log, step_bias, skip, norm) = op.state, weights
    runs = state.key_heads if isinstance(op, ops.DeltaNet) and op.interleaved else 1
    widths = [state.key_heads * state.key_dim] * 2 + [state.value_heads * state.value_dim] * 2

    def parts(x: Tensor, sizes: list[int]) -> list[Tensor]:
        pieces = x.float().unflatten(2, (runs, -1)).split([n // runs for n in sizes], dim=3)
        return [piece.flatten(2) for piece in pieces]

    *qkv, z = parts(qkvz[:, :, : sum(widths)], widths)
    mixed = _filter(torch.cat(qkv, dim=2), history, taps, bias)

    # From here on, all are [sequence, value head, token, dimension].
    qk, v = silu(mixed, inplace=True).split([2 * widths[0], widths[2]], dim=2)
    qk = qk.unflatten(2, (-1, state.key_dim)).transpose(1, 2)
    if skip is None:
        qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(state.value_heads // state.key_heads, dim=1).chunk(2, dim=1)
    v = v.unflatten(2, (-1, state.value_dim)).transpose(1, 2)
    *b, a = parts(ba, [state.value_heads] * (2 if skip is None else 1))
    steps = softplus(a + step_bias)
    logs = (-decay_log.exp() * steps).cumsum(1).mT[..., None]
    # What is left at each token of the first matrix, and of what each earlier token added.
    left, since = logs.exp(), (logs - logs.mT).tril().exp().tril()

    if skip is None:  # what a token adds depends linearly on what the earlier ones did
        strength = b[0].sigmoid().mT[..., None]
        added = torch.linalg.solve_triangular(
            strength * (k @ k.mT) * since,
            strength * (v - left * (k @ matrices)),
            upper=False,
            unitriangular=True,
        )
    else:
        added = v * steps.mT[..., None]
    found = left * (q @ matrices) + (q @ k.mT * since) @ added
    matrices.mul_(left[:, :, -1:]).add_((k.mT * since[:, :, -1:]) @ added)
    if skip is None:
        found = rms_norm(found * state.key_dim**-0.5, norm.shape, norm, op.eps)
        is_sigmoid = isinstance(op, ops.DeltaNet) and op.sigmoid_gate
        return found.transpose(1, 2).flatten(2) * (z.sigmoid() if is_sigmoid else silu(z))
    gated = (found + skip[:, None, None] * v).transpose(1, 2).flatten(2) * silu(z)
    groups = gated.unflatten(2, (state.key_heads, -1))
    return torch.mul(rms_norm(groups, groups.shape[3:], eps=op.eps).flatten(2), norm)
