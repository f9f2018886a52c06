"""A gated delta net in PyTorch's ops, which takes a stretch of tokens in a few products."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import torch
from torch.nn.functional import rms_norm, silu, softplus

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.cache import StateSlots
from firstlight.graph import ops
from firstlight.graph.batch import Chunk

Tensor = torch.Tensor

_STRETCH = 64


def delta_net(
    op: ops.DeltaNet,
    qkvz: Tensor,
    ba: Tensor,
    weights: Sequence[Tensor],
    batch: Batch,
    slots: StateSlots,
    out: Tensor,
    most_elements: int,
) -> None:
    first_row, size = 0, max(op.state.size // 4, _STRETCH * qkvz.shape[1])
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
                results[:, part] = _advance(op, given[:, part], gates[:, part], weights, *state)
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


def _advance(
    op: ops.DeltaNet,
    qkvz: Tensor,
    ba: Tensor,
    weights: Sequence[Tensor],
    matrices: Tensor,
    history: Tensor,
) -> Tensor:
    """`qkvz` and `ba` are [sequence, token, column]. The last two are updated in place."""
    state, (taps, decay_log, step_bias, norm) = op.state, weights
    runs, tokens = state.key_heads if op.interleaved else 1, qkvz.shape[1]
    widths = [state.key_heads * state.key_dim] * 2 + [state.value_heads * state.value_dim] * 2

    def parts(x: Tensor, sizes: list[int]) -> list[Tensor]:
        pieces = x.float().unflatten(2, (runs, -1)).split([n // runs for n in sizes], dim=3)
        return [piece.flatten(2) for piece in pieces]

    *qkv, z = parts(qkvz, widths)
    inputs = torch.cat([history, torch.cat(qkv, dim=2)], dim=1)
    history.copy_(inputs[:, tokens:])
    mixed = torch.zeros_like(inputs[:, :tokens])
    for tap in range(state.taps):
        mixed.addcmul_(inputs[:, tap : tap + tokens], taps[:, tap])

    # From here on, all are [sequence, value head, token, dimension].
    qk, v = silu(mixed, inplace=True).split([2 * widths[0], widths[2]], dim=2)
    qk = qk.unflatten(2, (-1, state.key_dim)).transpose(1, 2)
    qk = qk * (qk.square().sum(3, keepdim=True) + 1e-6).rsqrt()
    q, k = qk.repeat_interleave(state.value_heads // state.key_heads, dim=1).chunk(2, dim=1)
    v = v.unflatten(2, (-1, state.value_dim)).transpose(1, 2)
    b, a = parts(ba, [state.value_heads] * 2)
    strength = b.sigmoid().mT[..., None]
    logs = (-decay_log.exp() * softplus(a + step_bias)).cumsum(1).mT[..., None]
    # What is left at each token of the first matrix, and of what each earlier token added.
    left, since = logs.exp(), (logs - logs.mT).tril().exp().tril()

    # What a token adds depends linearly on what the earlier ones did.
    added = torch.linalg.solve_triangular(
        strength * (k @ k.mT) * since,
        strength * (v - left * (k @ matrices)),
        upper=False,
        unitriangular=True,
    )
    found = (left * (q @ matrices) + (q @ k.mT * since) @ added) * state.key_dim**-0.5
    matrices.mul_(left[:, :, -1:]).add_((k.mT * since[:, :, -1:]) @ added)
    return rms_norm(found, norm.shape, norm, op.eps).transpose(1, 2).flatten(2) * silu(z)
