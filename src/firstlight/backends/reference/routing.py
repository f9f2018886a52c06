"""Choosing experts, by its definition."""

from __future__ import annotations

import torch

from firstlight.graph.ops import Routing


def route(
    logits: torch.Tensor,
    routing: Routing,
    bias: torch.Tensor | None,
    top_k: int,
    gains: torch.Tensor | None = None,
) -> torch.Tensor:
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = scores + (0 if bias is None else bias)
    groups = merits.unflatten(1, (routing.groups, -1))
    ranked = groups.topk(routing.group_best).values.sum(2).argsort(descending=True, stable=True)
    dropped = (ranked.argsort() >= routing.kept_groups)[..., None]
    merits = groups.masked_fill(dropped, -torch.inf).flatten(1)
    chosen = merits.argsort(descending=True, stable=True)[:, :top_k]
    weights = scores.gather(1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    weights = weights if gains is None else weights * gains[chosen]
    return torch.cat([chosen.float(), weights * routing.scale], dim=1)
