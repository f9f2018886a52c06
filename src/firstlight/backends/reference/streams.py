"""The ops of residual streams and n-grams, by their definitions."""

from __future__ import annotations

import torch

from firstlight.graph.stream_ops import EmbedNgrams

Tensor = torch.Tensor


def mix(x: Tensor, gates: Tensor, width: int) -> Tensor:
    return torch.unflatten(x * gates.sigmoid(), 1, (-1, width)).mean(1)


def fed(x: Tensor, gates: Tensor) -> Tensor:
    """What the streams gain."""
    return (2 * gates.sigmoid()[..., None] * x[:, None]).flatten(1)


def match(queries: Tensor, keys: Tensor, x: Tensor) -> Tensor:
    dots = (queries * keys).unflatten(1, (-1, x.shape[1])).sum(2) / x.shape[1] ** 0.5
    gates = (dots.sign() * dots.abs().clamp(min=1e-6).sqrt()).sigmoid()
    return torch.flatten(gates[..., None] * x[:, None], 1)


def ngram_rows(op: EmbedNgrams, latest: Tensor, positions: Tensor) -> Tensor:
    """Each head's row in this rank's table, or -1. `latest` has each row's tokens, its own last."""
    tokens, sizes = latest.long().flip(1), positions.new_tensor(op.sizes, dtype=torch.long)
    hashes, has_ended = [tokens[:, 0] * op.multipliers[0]], positions < 0
    for back, multiplier in enumerate(op.multipliers[1:], 1):
        has_ended = has_ended | (positions < back) | (tokens[:, back] == op.eos)
        hashes.append(hashes[-1] ^ tokens[:, back].masked_fill(has_ended, op.eos) * multiplier)
    by_head = torch.stack(hashes[1:], 1).repeat_interleave(len(sizes) // len(hashes[1:]), dim=1)
    rows = by_head % sizes + sizes.cumsum(0) - sizes
    part, within = rows // op.part_rows, rows % op.part_rows - op.first
    is_held = torch.where(part < op.parts, (within >= 0) & (within < op.held), op.first == 0)
    return torch.where(is_held, part * op.held + within, -1)
