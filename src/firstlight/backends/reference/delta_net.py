"""The gated delta net by its definition: one token at a time."""

from __future__ import annotations

import torch
from torch.nn.functional import rms_norm, silu, softplus

from firstlight.graph.batch import Chunk
from firstlight.graph.ops import DeltaNet

_LENGTH_EPS = 1e-6


def _runs(op: DeltaNet, x: torch.Tensor, widths: list[int]) -> list[torch.Tensor]:
    """Takes a projection apart. Each run has so many columns for a key head."""
    heads = op.state.key_heads
    if op.interleaved:
        return [own.flatten(1) for own in x.unflatten(1, (heads, -1)).split_with_sizes(widths, 2)]
    return list(x.split_with_sizes([heads * width for width in widths], 1))


def _unit_length(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _LENGTH_EPS).rsqrt()


def delta_net(
    op: DeltaNet,
    qkvz: torch.Tensor,
    ba: torch.Tensor,
    slots: torch.Tensor,
    chunks: list[Chunk],
    taps: torch.Tensor,
    decay_log: torch.Tensor,
    step_bias: torch.Tensor,
    norm: torch.Tensor,
) -> torch.Tensor:
    """A row of `slots` has the heads' matrices, and then the filter's latest inputs."""
    state = op.state
    heads, per_key = state.value_heads, state.value_heads // state.key_heads
    widths = [state.key_dim] * 2 + [per_key * state.value_dim] * 2
    *qkv, z = _runs(op, qkvz, widths)
    b, a = _runs(op, ba, [per_key] * 2)
    rates, decays = b.sigmoid(), (-decay_log.exp() * softplus(a + step_bias)).exp()
    sizes = [heads * state.key_dim * state.value_dim, (state.taps - 1) * state.channels]
    fresh, outputs = torch.cat(qkv, dim=1), list[torch.Tensor]()

    for chunk in chunks:
        first, count = len(outputs), len(chunk.token_ids)
        begun = torch.zeros(sum(sizes)) if chunk.state is None else slots[chunk.state, : sum(sizes)]
        memory, earlier = begun.clone().split_with_sizes(sizes)
        memory = memory.view(heads, state.key_dim, state.value_dim)
        inputs = torch.cat([earlier.view(-1, state.channels), fresh[first : first + count]])
        filtered = silu((inputs.unfold(0, state.taps, 1) * taps).sum(2))
        q, k, v = filtered.split_with_sizes([own.shape[1] for own in qkv], 1)
        q, k = (
            _unit_length(x.unflatten(1, (-1, state.key_dim))).repeat_interleave(per_key, dim=1)
            for x in (q, k)
        )
        v = v.unflatten(1, (heads, -1))
        for t in range(count):
            memory *= decays[first + t, :, None, None]
            error = v[t] - (k[t, :, None] @ memory)[:, 0]
            memory += k[t, :, :, None] * (rates[first + t, :, None] * error)[:, None]
            outputs.append((q[t, :, None] @ memory)[:, 0] / state.key_dim**0.5)
            for slot in (slot for after, slot in chunk.saves if after == t + 1):
                latest = inputs[t + 1 : t + state.taps]
                slots[slot, : sum(sizes)] = torch.cat([memory.flatten(), latest.flatten()])

    return rms_norm(torch.stack(outputs), norm.shape, norm, op.eps).flatten(1) * silu(z)
