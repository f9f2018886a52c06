"""Samples tokens on the device. The requests decide what work is needed, never the logits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
import torch

from firstlight.backends.cuda.device import CudaDevice
from firstlight.footprints.cuda import SAMPLER_ROWS
from firstlight.graph.batch import NO_TOKEN, Sample, Sampled

Tensor = torch.Tensor
_LARGEST = torch.finfo(torch.float32).max


def _is_plain(sample: Sample) -> bool:
    """Greedy and unscored, which all the rows can be at once."""
    sampling = sample.sampling
    return (
        sample.top_logprobs is None
        and sample.given is None
        and not sampling.temperature
        and not _is_adjusted(sample)
    )


def _is_adjusted(sample: Sample) -> bool:
    sampling = sample.sampling
    return any(
        (
            sampling.allowed,
            sampling.bias_ids,
            sample.banned,
            sample.mask,
            sample.prompt_ids,
            sample.output_ids,
        )
    )


class Sampler:
    def __init__(self, device: CudaDevice) -> None:
        self._device = device

    def sample(self, logits: Tensor, samples: Sequence[Sample], tokens: Tensor) -> list[Tensor]:
        """Fills in `tokens`. Gives what `read` needs for the samples that want logprobs."""
        lowest, highest = logits.aminmax(dim=1)
        tokens.copy_(logits.argmax(dim=1))
        scored = []
        for rows in _blocks(len(samples)):
            if not all(map(_is_plain, own := samples[rows])):
                tokens[rows], shown = self._choose(logits[rows], own)
                if (top := _most_logprobs(own)) is not None:
                    scored += self._score(
                        shown, tokens[rows].long().clamp(min=0)[:, None], own, top
                    )
        tokens.masked_fill_(~(lowest.isfinite() & highest.isfinite()), NO_TOKEN)
        return scored

    def _column(self, values: Iterable[float], dtype: type = np.float32) -> Tensor:
        return self._device.upload(np.array(list(values), dtype))[:, None]

    def _places(
        self, samples: Sequence[Sample], vocab: int, ids: Callable[[Sample], Sequence[int]]
    ) -> Tensor:
        """Indices into the flattened rows."""
        rows = [
            np.asarray(ids(sample), np.int64) + row * vocab for row, sample in enumerate(samples)
        ]
        return self._device.upload(np.concatenate(rows))

    def _adjust(self, logits: Tensor, samples: Sequence[Sample]) -> Tensor:
        x, vocab = logits.clone(), logits.shape[1]

        def counts(ids: Callable[[Sample], Sequence[int]]) -> Tensor:
            places = self._places(samples, vocab, ids)
            return x.new_zeros(x.numel()).index_add_(0, places, x.new_ones(len(places))).view_as(x)

        samplings = [sample.sampling for sample in samples]
        if any(s.bias_ids for s in samplings):
            biases = np.clip(
                list(chain.from_iterable(s.bias_values for s in samplings)), -_LARGEST, _LARGEST
            )
            x.view(-1).index_add_(
                0,
                self._places(samples, vocab, lambda d: d.sampling.bias_ids),
                self._column(biases)[:, 0],
            )
        if any(sample.prompt_ids or sample.output_ids for sample in samples):
            written = counts(lambda sample: sample.output_ids)
            penalty = self._column(min(max(s.repetition_penalty, 1e-30), 1e30) for s in samplings)
            seen = written + counts(lambda sample: sample.prompt_ids) > 0
            x = torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)
            x -= written * self._column(s.frequency_penalty for s in samplings)
            x -= (written > 0) * self._column(s.presence_penalty for s in samplings)
        x.clamp_(-_LARGEST, _LARGEST)
        if any(s.allowed for s in samplings):
            restricted = self._column((bool(s.allowed) for s in samplings), np.bool_)
            x.masked_fill_(restricted & (counts(lambda d: d.sampling.allowed) == 0), -torch.inf)
        if any(sample.mask for sample in samples):
            size = -(-vocab // 8)
            masks = b"".join((sample.mask or b"\xff" * size)[:size] for sample in samples)
            packed = self._device.upload(np.frombuffer(bytearray(masks), np.uint8)).view(
                len(samples), size, 1
            )
            bits = packed >> torch.arange(8, dtype=torch.uint8, device=x.device) & 1
            x.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -torch.inf)
        if any(sample.banned for sample in samples):
            x.view(-1).index_fill_(0, self._places(samples, vocab, lambda d: d.banned), -torch.inf)
        return x

    def _choose(self, logits: Tensor, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
        """With the logits that are to be scored."""
        x = self._adjust(logits, samples) if any(map(_is_adjusted, samples)) else logits
        peak, tokens = x.max(dim=1, keepdim=True)
        keeps = [d.sampling.scores_processed and d.top_logprobs is not None for d in samples]
        if any(sample.sampling.temperature for sample in samples):
            is_random = self._column((bool(d.sampling.temperature) for d in samples), np.bool_)
            # A scale of zero would turn forbidden tokens into NaN.
            scales = self._column(max(1 / (d.sampling.temperature or 1), 1e-30) for d in samples)
            weights = (x - peak).mul_(scales).exp_()
            is_out = weights < self._floors(weights, samples)
            mass = weights.masked_fill_(is_out, 0).cumsum(1, dtype=torch.float64)
            point = mass[:, -1:] * self._column((sample.uniform for sample in samples), np.float64)
            picked = torch.searchsorted(mass, point, right=True).clamp_(max=x.shape[1] - 1)
            tokens = torch.where(is_random, picked, tokens)
            if any(keeps):
                x = (x * scales).clamp_(max=_LARGEST).masked_fill_(is_out & is_random, -torch.inf)
        if any(sample.given is not None for sample in samples):
            given = self._column((-1 if d.given is None else d.given for d in samples), np.int64)
            tokens = torch.where(given >= 0, given, tokens)
        shown = torch.where(self._column(keeps, np.bool_), x, logits) if any(keeps) else logits
        return tokens[:, 0], shown

    def _floors(self, weights: Tensor, samples: Sequence[Sample]) -> Tensor:
        """The least weight that each row's filters let through."""
        samplings, vocab = [sample.sampling for sample in samples], weights.shape[1]
        floor = self._column(s.min_p for s in samplings)
        if not any(s.top_k or s.top_p < 1 for s in samplings):
            return floor
        falling = weights.sort(dim=1, descending=True).values
        kth = falling.gather(1, self._column(((s.top_k or vocab) - 1 for s in samplings), np.int64))
        floor = torch.maximum(floor, kth)
        mass = falling.masked_fill_(falling < floor, 0).cumsum(1, dtype=torch.float64)
        shares = self._column((s.top_p for s in samplings), np.float64)
        last = torch.searchsorted(mass, mass[:, -1:] * shares).clamp_(max=vocab - 1)
        return torch.maximum(floor, falling.gather(1, last) * (shares < 1))

    def _score(
        self, logits: Tensor, tokens: Tensor, samples: Sequence[Sample], top: int
    ) -> list[Tensor]:
        scores = logits.log_softmax(dim=1)
        if any(as_logits := [sample.sampling.scores_logits for sample in samples]):
            scores = torch.where(self._column(as_logits, np.bool_), logits, scores)
        ranks = 1 + (logits > logits.gather(1, tokens)).sum(dim=1)
        return [scores.gather(1, tokens)[:, 0], ranks, *scores.topk(min(top, logits.shape[1]))]


def _blocks(count: int) -> list[slice]:
    return [slice(first, first + SAMPLER_ROWS) for first in range(0, count, SAMPLER_ROWS)]


def _most_logprobs(samples: Sequence[Sample]) -> int | None:
    return max((d.top_logprobs for d in samples if d.top_logprobs is not None), default=None)


def read(samples: Sequence[Sample], tokens: Tensor, scored: list[Tensor]) -> list[Sampled]:
    """From copies of what `sample` made, once they have reached the host."""
    sampled, scores = [Sampled(token, 0.0, 0, [], []) for token in tokens.tolist()], iter(scored)
    for rows in _blocks(len(samples)):
        if _most_logprobs(samples[rows]) is not None:
            logprobs, ranks, tops, ids = (next(scores).tolist() for _ in range(4))
            for i, sample in enumerate(samples[rows]):
                top = sample.top_logprobs or 0
                token = sampled[rows.start + i].token
                sampled[rows.start + i] = Sampled(
                    token, logprobs[i], ranks[i], ids[i][:top], tops[i][:top]
                )
    return sampled
