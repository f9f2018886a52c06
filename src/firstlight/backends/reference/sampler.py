"""Sampling by its definition: sort, cut, draw."""

from __future__ import annotations

import torch

from firstlight.graph.batch import NO_TOKEN, Draw, Drawn


def sample(logits: torch.Tensor, draw: Draw) -> Drawn:
    if not logits.isfinite().all():
        return Drawn(NO_TOKEN, 0.0, 0, [], [])
    logits = logits.double()
    token = _choose(_adjust(logits, draw), draw) if draw.given is None else draw.given
    if draw.top_logprobs is None:
        return Drawn(token, 0.0, 0, [], [])
    logprobs = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[: draw.top_logprobs]
    rank = 1 + int((logits > logits[token]).sum())
    return Drawn(token, float(logprobs[token]), rank, top.tolist(), logprobs[top].tolist())


def _adjust(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    sampling = draw.sampling

    def counts(*token_ids: int) -> torch.Tensor:
        return torch.tensor(token_ids, dtype=torch.long).bincount(minlength=len(logits))

    x = logits.clone()
    x[list(sampling.bias_ids)] += torch.tensor(sampling.bias_values, dtype=x.dtype)
    penalised = torch.where(x > 0, x / sampling.repetition_penalty, x * sampling.repetition_penalty)
    x = torch.where(counts(*draw.prompt_ids, *draw.output_ids) > 0, penalised, x)
    written = counts(*draw.output_ids)
    x -= sampling.frequency_penalty * written + sampling.presence_penalty * (written > 0)
    x = x.nan_to_num()
    if sampling.allowed:
        x[counts(*sampling.allowed) == 0] = -torch.inf
    if draw.mask is not None:
        bits = torch.tensor(list(draw.mask))[:, None] >> torch.arange(8) & 1
        x[bits.flatten()[: len(x)] == 0] = -torch.inf
    x[list(draw.banned)] = -torch.inf
    return x


def _choose(logits: torch.Tensor, draw: Draw) -> int:
    sampling = draw.sampling
    if sampling.temperature == 0:
        return int(logits.argmax())
    weights = ((logits - logits.max()) / sampling.temperature).exp()
    weights[weights < sampling.min_p] = 0
    if 0 < sampling.top_k < len(weights):
        weights[weights < weights.topk(sampling.top_k).values[-1]] = 0
    if sampling.top_p < 1:
        falling = weights.sort(descending=True).values
        mass = falling.cumsum(0)
        weights[weights < falling[torch.searchsorted(mass, sampling.top_p * mass[-1])]] = 0
    mass = weights.cumsum(0)
    return int(torch.searchsorted(mass, draw.uniform * mass[-1], right=True))
