"""Recurrent layers by their definitions: one token at a time.

A row of `slots` has the heads' matrices, and then the filter's latest inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch.nn.functional import rms_norm, silu, softplus

from firstlight.graph.batch import Chunk
from firstlight.graph.cache import RecurrentState
from firstlight.graph.ops import DeltaNet, GatedFilter, StateSpace
from firstlight.graph.weights import Weight

Tensor = torch.Tensor
_LENGTH_EPS = 1e-6


def windows(
    state: RecurrentState, x: Tensor, slots: Tensor, chunks: list[Chunk]
) -> Iterator[Tensor]:
    """For each chunk, its tokens' latest inputs as [token, channel, tap]."""
    first = state.value_heads * state.key_dim * state.value_dim
    kept = slots[:, first:][:, : (state.taps - 1) * state.channels].unflatten(1, (-1, x.shape[1]))
    for chunk, own in zip(chunks, x.split([len(c.token_ids) for c in chunks]), strict=True):
        inputs = torch.cat(
            [torch.zeros_like(kept[0]) if chunk.state is None else kept[chunk.state], own]
        )
        yield inputs.unfold(0, state.taps, 1)
        for after, slot in chunk.saves:
            kept[slot] = inputs[after : after + state.taps - 1]


def filtered(
    state: RecurrentState,
    x: Tensor,
    slots: Tensor,
    chunks: list[Chunk],
    taps: Tensor,
    dilation: int = 1,
) -> Tensor:
    return torch.cat(
        [(own[..., ::dilation] * taps).sum(2) for own in windows(state, x, slots, chunks)]
    )


def _heads(state: RecurrentState, qkv: Tensor) -> list[Tensor]:
    """Queries, keys and values, each as [token, value head, dimension]."""
    keys, per_key = state.key_heads * state.key_dim, state.value_heads // state.key_heads
    *qk, v = qkv.tensor_split([keys, 2 * keys], dim=1)
    repeated = [x.unflatten(1, (-1, state.key_dim)).repeat_interleave(per_key, dim=1) for x in qk]
    return [*repeated, v.unflatten(1, (state.value_heads, -1))]


def _recur(
    qkv: list[Tensor],
    rates: Tensor,
    decays: Tensor,
    recalls: bool,
    slots: Tensor,
    chunks: list[Chunk],
) -> Tensor:
    (q, k, v), outputs = qkv, list[Tensor]()
    shape = (*k.shape[1:], v.shape[2])
    kept = slots[:, : torch.Size(shape).numel()].unflatten(1, shape)
    for chunk in chunks:
        memory = torch.zeros(shape) if chunk.state is None else kept[chunk.state].clone()
        for count, t in enumerate(range(len(outputs), len(outputs) + len(chunk.token_ids)), 1):
            memory *= decays[t, :, None, None]
            error = v[t] - (k[t, :, None] @ memory)[:, 0] if recalls else v[t]
            memory += k[t, :, :, None] * (rates[t, :, None] * error)[:, None]
            outputs.append((q[t, :, None] @ memory)[:, 0])
            kept[[slot for after, slot in chunk.saves if after == count]] = memory
    return torch.stack(outputs)


def delta_net(
    op: DeltaNet,
    qkvz: Tensor,
    ba: Tensor,
    slots: Tensor,
    chunks: list[Chunk],
    taps: Tensor,
    decay_log: Tensor,
    step_bias: Tensor,
    norm: Tensor,
) -> Tensor:
    state, runs = op.state, op.state.key_heads if op.interleaved else 1

    def parts(x: Tensor, widths: list[int]) -> list[Tensor]:
        pieces = x.unflatten(1, (runs, -1)).split_with_sizes([n // runs for n in widths], 2)
        return [own.flatten(1) for own in pieces]

    *qkv, z = parts(qkvz, [state.key_heads * state.key_dim] * 2 + [op.out.width] * 2)
    b, a = parts(ba, [state.value_heads] * 2)
    *qk, v = _heads(state, silu(filtered(state, torch.cat(qkv, dim=1), slots, chunks, taps)))
    q, k = (x * (x.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt() for x in qk)
    decays = (-decay_log.exp() * softplus(a + step_bias)).exp()
    found = _recur([q / state.key_dim**0.5, k, v], b.sigmoid(), decays, True, slots, chunks)
    gates = z.sigmoid() if op.sigmoid_gate else silu(z)
    return rms_norm(found, norm.shape, norm, op.eps).flatten(1) * gates


def state_space(
    op: StateSpace, x: Tensor, slots: Tensor, chunks: list[Chunk], widen: Callable[[Weight], Tensor]
) -> Tensor:
    state, bias = op.state, widen(op.filter_bias) if op.filter_bias else 0
    fresh, z, a = x.split_with_sizes([state.channels, op.out.width, state.value_heads], 1)
    qkv = _heads(state, silu(filtered(state, fresh, slots, chunks, widen(op.filter)) + bias))
    steps = softplus(a + widen(op.step_bias))
    found = _recur(qkv, steps, (-widen(op.decay_log).exp() * steps).exp(), False, slots, chunks)
    found = (found + widen(op.skip)[:, None] * qkv[2]).flatten(1) * silu(z)
    groups = found.unflatten(1, (state.key_heads, -1))
    return rms_norm(groups, groups.shape[2:], eps=op.eps).flatten(1) * widen(op.norm)


def gated_filter(
    op: GatedFilter,
    x: Tensor,
    slots: Tensor,
    chunks: list[Chunk],
    widen: Callable[[Weight], Tensor],
) -> Tensor:
    (u, b, c), bias = x.chunk(3, dim=1), widen(op.filter_bias) if op.filter_bias else 0
    return c * (filtered(op.state, b * u, slots, chunks, widen(op.filter)) + bias)
