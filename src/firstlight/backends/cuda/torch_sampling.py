"""The sampling kernels in PyTorch's own ops. They sort, a few rows at a time."""

from __future__ import annotations

import torch

Tensor = torch.Tensor
_ROWS = 16
_LARGEST = torch.finfo(torch.float32).max


def adjust(logits: Tensor, rules: Tensor, counts: Tensor, masks: Tensor, tokens: Tensor) -> None:
    vocab, every = logits.shape[1], torch.arange(len(tokens), device=logits.device)
    for x, own in zip(logits.split(_ROWS), rules.split(_ROWS), strict=True):
        history, mask, first, end, penalty, frequency, presence = own.T[:, :, None]
        count = counts[history[:, 0].long()] * (history >= 0)
        is_ahead = (every >= first) & (every < end)
        count.scatter_add_(1, tokens.long().expand_as(is_ahead), 2 * is_ahead.int())
        x.copy_(torch.where(count > 0, torch.where(x > 0, x / penalty, x * penalty), x))
        x.sub_((count >> 1) * frequency + (count > 1) * presence).clamp_(-_LARGEST, _LARGEST)
        if 8 * masks.shape[1] >= vocab:
            shifts = torch.arange(8, dtype=torch.uint8, device=x.device)
            bits = (masks[mask[:, 0].long(), :, None] >> shifts & 1).flatten(1)[:, :vocab]
            x.masked_fill_((bits == 0) & (mask >= 0), -torch.inf)


def draw(logits: Tensor, filters: Tensor, tokens: Tensor, floors: Tensor) -> None:
    last, given = logits.shape[1] - 1, (logits, filters, tokens, floors)
    for x, own, chosen, least in zip(*(rows.split(_ROWS) for rows in given), strict=True):
        scale, floor, top_k, top_p, uniform = own.T[:, :, None]
        logs = (x - x.amax(dim=1, keepdim=True)).mul_(scale)
        falling = logs.sort(dim=1, descending=True).values
        kth = falling.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        floor = torch.maximum(floor, kth)
        mass = _running_mass(falling, floor)
        end = torch.searchsorted(mass, mass[:, -1:] * top_p).clamp_(max=last)
        floor = torch.where(top_p < 1, falling.gather(1, end), floor)
        mass = _running_mass(logs, floor)
        point = mass[:, -1:] * uniform.clamp(max=1 - 2**-24)
        picked = torch.searchsorted(mass, point, right=True).clamp_(max=last)
        chosen.copy_(torch.where(scale > 0, picked, chosen[:, None])[:, 0])
        least.copy_(torch.where(scale > 0, floor, -torch.inf)[:, 0])


def _running_mass(logs: Tensor, floor: Tensor) -> Tensor:
    return logs.exp().masked_fill_(logs < floor, 0).cumsum(1, dtype=torch.float64)
