"""The GPU's sampler against the reference's, which sorts."""

from __future__ import annotations

import random
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from firstlight.backends.cuda import sampler
from firstlight.backends.cuda.device import CudaDevice
from firstlight.backends.reference.sampler import sample_token
from firstlight.footprints.tiles import MOST_CANDIDATES
from firstlight.graph.batch import NO_TOKEN, History, Sample, Sampled, Sampling


def _random_sample(rng: random.Random, likely: list[int], vocab: int, scored: bool) -> Sample:
    def some() -> list[int]:
        return rng.sample(likely, rng.choice([0, 0, 20]))

    biased, pick = some(), rng.choice
    filters = (pick([0, 0.7, 1]), pick([0, 5, 300]), pick([1, 0.8]), pick([0, 0, 0.1]))
    penalties = (pick([1, 1.3]), pick([0, 0.5]), pick([0, -1]))
    scores = (pick([False, True]), pick([False, True]))
    sampling = Sampling(*filters, *penalties, some(), biased, [3.0] * len(biased), *scores)
    mask, top = (
        pick([None, rng.randbytes(-(-vocab // 32) * 4)]),
        pick([None, 0, 4][: 1 + 2 * scored]),
    )
    written = rng.choices(likely[:9], k=pick([0, 12]))
    full = Sample(0, sampling, rng.random(), None, top, some()[:5], mask, some(), written)
    return pick([full, full, full, Sample(0), Sample(0, given=7, top_logprobs=1)])


def _is_alike(ours: Sampled, truth: Sampled, is_scored: bool) -> bool:
    if not is_scored or truth.token == NO_TOKEN:
        return ours.token == truth.token
    finite = int(np.isfinite(truth.top_logprobs).sum())
    found, expected = ((own.token, own.rank, own.top_ids[:finite]) for own in (ours, truth))
    return found == expected and bool(np.isclose(ours.logprob, truth.logprob, rtol=0, atol=1e-4))


def _wrong(device: CudaDevice, kernels: Any, logits: torch.Tensor, samples: list[Sample]) -> int:
    """Half of what each has written comes in an earlier step, and two tokens are still ahead."""
    histories = torch.full(logits.shape, 7, dtype=torch.int32, device=device.torch)
    own = sampler.Sampler(device, kernels, histories)
    earlier, later, ahead = [], [], list[int]()
    for slot, sample in enumerate(samples):
        written, history = sample.output_ids, History(slot, True, 0)
        ahead += written[-2:] or [0, 0]
        if sample.prompt_ids or written:
            earlier.append(
                Sample(0, prompt_ids=sample.prompt_ids, output_ids=written[:5], history=history)
            )
            history = History(slot, False, len(written[-2:]))
            sample = replace(sample, prompt_ids=(), output_ids=written[5:-2], history=history)
        later.append(sample)
    inputs, rows = device.upload(np.array(ahead, np.int32)), range(1, len(ahead), 2)
    tokens = torch.zeros(len(samples), dtype=torch.int32, device=device.torch)
    for step in filter(None, (earlier, later)):
        given = logits[: len(step)].to(device.torch, copy=True)
        scored = own.sample(given, step, rows[: len(step)], inputs, tokens[: len(step)])
    answers = zip(logits, samples, sampler.read(later, tokens, scored), strict=True)
    return sum(
        not _is_alike(ours, sample_token(row, sample), sample.top_logprobs is not None)
        for row, sample, ours in answers
    )


def error(device: CudaDevice, kernels: Any) -> float:
    """Any other token, rank or order of the likeliest counts as 20."""
    rng, noise, wrong = random.Random(0), torch.Generator().manual_seed(0), 0
    for rows, scored in ((40, True), (20, False)):
        logits = 2 * torch.randn(rows, 333, generator=noise)
        likely = logits.argsort(dim=1, descending=True)[:, :40].tolist()
        samples = [_random_sample(rng, own, 333, scored) for own in likely]
        logits[3, 5], logits[-1, 0] = torch.nan, -torch.inf
        wrong += _wrong(device, kernels, logits, samples)
    # Rows of several blocks: steep and flat, with ties, and with more candidates than have room.
    vocab = MOST_CANDIDATES + 999
    filters = [
        (1, 0, 1),
        (0.3, 0, 0.9),
        (9, 0, 0.99),
        (1, 20, 0.8),
        (9, vocab - 9, 1),
        (1, 50, 0.5),
    ]
    logits = 2 * torch.randn(len(filters), vocab, generator=noise)
    logits[-1].round_()
    wide = [Sampling(*own, scores_processed=True) for own in filters]
    samples = [Sample(0, own, rng.random(), top_logprobs=0) for own in wide]
    return 20.0 * (wrong + _wrong(device, kernels, logits, samples))
