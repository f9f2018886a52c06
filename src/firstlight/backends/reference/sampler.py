"""Sampling by its definition: sort, cut, sample."""

from __future__ import annotations

import torch

from firstlight.graph.batch import NO_TOKEN, Sample, Sampled


def sample_token(logits: torch.Tensor, sample: Sample) -> Sampled:
    if not logits.isfinite().all():
        return Sampled(NO_TOKEN, 0.0, 0, [], [])
    logits = logits.double()
    if (token := sample.given) is None:
        token, processed = _choose(_adjust(logits, sample), sample)
        logits = processed if sample.sampling.scores_processed else logits
    if sample.top_logprobs is None:
        return Sampled(token, 0.0, 0, [], [])
    logprobs = logits if sample.sampling.scores_logits else logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[: sample.top_logprobs]
    rank = 1 + int((logits > logits[token]).sum())
    return Sampled(token, float(logprobs[token]), rank, top.tolist(), logprobs[top].tolist())


def _adjust(logits: torch.Tensor, sample: Sample) -> torch.Tensor:
    sampling = sample.sampling

    def counts(*token_ids: int) -> torch.Tensor:
        return torch.tensor(token_ids, dtype=torch.long).bincount(minlength=len(logits))

    x = logits.clone()
    x[list(sampling.bias_ids)] += torch.tensor(sampling.bias_values, dtype=x.dtype)
    penalised = torch.where(x > 0, x / sampling.repetition_penalty, x * sampling.repetition_penalty)
    x = torch.where(counts(*sample.prompt_ids, *sample.output_ids) > 0, penalised, x)
    written = counts(*sample.output_ids)
    x -= sampling.frequency_penalty * written + sampling.presence_penalty * (written > 0)
    x = x.nan_to_num()
    if sampling.allowed:
        x[counts(*sampling.allowed) == 0] = -torch.inf
    if sample.mask is not None:
        bits = torch.tensor(list(sample.mask))[:, None] >> torch.arange(8) & 1
        x[bits.flatten()[: len(x)] == 0] = -torch.inf
    x[list(sample.banned)] = -torch.inf
    return x


def _choose(logits: torch.Tensor, sample: Sample) -> tuple[int, torch.Tensor]:
    """With the logits that it was chosen by."""
    sampling = sample.sampling
    if sampling.temperature == 0:
        return int(logits.argmax()), logits
    weights = ((logits - logits.max()) / sampling.temperature).exp()
    is_out = weights < sampling.min_p
    if 0 < sampling.top_k < len(weights):
        is_out |= weights < weights.topk(sampling.top_k).values[-1]
    if sampling.top_p < 1:
        falling = weights.masked_fill(is_out, 0).sort(descending=True).values
        mass = falling.cumsum(0)
        is_out |= weights < falling[torch.searchsorted(mass, sampling.top_p * mass[-1])]
    mass = weights.masked_fill(is_out, 0).cumsum(0)
    token = int(torch.searchsorted(mass, sample.uniform * mass[-1], right=True))
    return token, (logits / sampling.temperature).masked_fill(is_out, -torch.inf)
