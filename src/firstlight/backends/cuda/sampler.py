"""Draws tokens on the device. The requests decide what work is needed, never the logits."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain

import numpy as np
import torch

from firstlight.backends.cuda.device import Device
from firstlight.footprints.cuda import SAMPLER_ROWS
from firstlight.graph.batch import NO_TOKEN, Draw, Drawn

Tensor = torch.Tensor
_LARGEST = torch.finfo(torch.float32).max


def _is_plain(draw: Draw) -> bool:
    """Greedy and unscored, which all the rows can be at once."""
    sampling = draw.sampling
    return (
        draw.top_logprobs is None
        and draw.given is None
        and not sampling.temperature
        and not _is_adjusted(draw)
    )


def _is_adjusted(draw: Draw) -> bool:
    sampling = draw.sampling
    return any(
        (
            sampling.allowed,
            sampling.bias_ids,
            draw.banned,
            draw.mask,
            draw.prompt_ids,
            draw.output_ids,
        )
    )


class Sampler:
    def __init__(self, device: Device) -> None:
        self._device = device

    def draw(self, logits: Tensor, draws: Sequence[Draw], tokens: Tensor) -> list[Tensor]:
        """Fills in `tokens`. Gives what `read` needs for the draws that want logprobs."""
        lowest, highest = logits.aminmax(dim=1)
        tokens.copy_(logits.argmax(dim=1))
        scored = []
        for rows in _blocks(len(draws)):
            if not all(map(_is_plain, own := draws[rows])):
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
        self, draws: Sequence[Draw], vocab: int, ids: Callable[[Draw], Sequence[int]]
    ) -> Tensor:
        """Indices into the flattened rows."""
        rows = [np.asarray(ids(draw), np.int64) + row * vocab for row, draw in enumerate(draws)]
        return self._device.upload(np.concatenate(rows))

    def _adjust(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        x, vocab = logits.clone(), logits.shape[1]

        def counts(ids: Callable[[Draw], Sequence[int]]) -> Tensor:
            places = self._places(draws, vocab, ids)
            return x.new_zeros(x.numel()).index_add_(0, places, x.new_ones(len(places))).view_as(x)

        samplings = [draw.sampling for draw in draws]
        if any(s.bias_ids for s in samplings):
            biases = np.clip(
                list(chain.from_iterable(s.bias_values for s in samplings)), -_LARGEST, _LARGEST
            )
            x.view(-1).index_add_(
                0,
                self._places(draws, vocab, lambda d: d.sampling.bias_ids),
                self._column(biases)[:, 0],
            )
        if any(draw.prompt_ids or draw.output_ids for draw in draws):
            written = counts(lambda draw: draw.output_ids)
            penalty = self._column(min(max(s.repetition_penalty, 1e-30), 1e30) for s in samplings)
            seen = written + counts(lambda draw: draw.prompt_ids) > 0
            x = torch.where(seen, torch.where(x > 0, x / penalty, x * penalty), x)
            x -= written * self._column(s.frequency_penalty for s in samplings)
            x -= (written > 0) * self._column(s.presence_penalty for s in samplings)
        x.clamp_(-_LARGEST, _LARGEST)
        if any(s.allowed for s in samplings):
            restricted = self._column((bool(s.allowed) for s in samplings), np.bool_)
            x.masked_fill_(restricted & (counts(lambda d: d.sampling.allowed) == 0), -torch.inf)
        if any(draw.mask for draw in draws):
            size = -(-vocab // 8)
            masks = b"".join((draw.mask or b"\xff" * size)[:size] for draw in draws)
            packed = self._device.upload(np.frombuffer(bytearray(masks), np.uint8)).view(
                len(draws), size, 1
            )
            bits = packed >> torch.arange(8, dtype=torch.uint8, device=x.device) & 1
            x.masked_fill_(bits.flatten(1)[:, :vocab] == 0, -torch.inf)
        if any(draw.banned for draw in draws):
            x.view(-1).index_fill_(0, self._places(draws, vocab, lambda d: d.banned), -torch.inf)
        return x

    def _choose(self, logits: Tensor, draws: Sequence[Draw]) -> tuple[Tensor, Tensor]:
        """With the logits that are to be scored."""
        x = self._adjust(logits, draws) if any(map(_is_adjusted, draws)) else logits
        peak, tokens = x.max(dim=1, keepdim=True)
        keeps = [d.sampling.scores_processed and d.top_logprobs is not None for d in draws]
        if any(draw.sampling.temperature for draw in draws):
            is_random = self._column((bool(d.sampling.temperature) for d in draws), np.bool_)
            # A scale of zero would turn forbidden tokens into NaN.
            scales = self._column(max(1 / (d.sampling.temperature or 1), 1e-30) for d in draws)
            weights = (x - peak).mul_(scales).exp_()
            is_out = weights < self._floors(weights, draws)
            mass = weights.masked_fill_(is_out, 0).cumsum(1, dtype=torch.float64)
            point = mass[:, -1:] * self._column((draw.uniform for draw in draws), np.float64)
            picked = torch.searchsorted(mass, point, right=True).clamp_(max=x.shape[1] - 1)
            tokens = torch.where(is_random, picked, tokens)
            if any(keeps):
                x = (x * scales).clamp_(max=_LARGEST).masked_fill_(is_out & is_random, -torch.inf)
        if any(draw.given is not None for draw in draws):
            given = self._column((-1 if d.given is None else d.given for d in draws), np.int64)
            tokens = torch.where(given >= 0, given, tokens)
        shown = torch.where(self._column(keeps, np.bool_), x, logits) if any(keeps) else logits
        return tokens[:, 0], shown

    def _floors(self, weights: Tensor, draws: Sequence[Draw]) -> Tensor:
        """The least weight that each row's filters let through."""
        samplings, vocab = [draw.sampling for draw in draws], weights.shape[1]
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
        self, logits: Tensor, tokens: Tensor, draws: Sequence[Draw], top: int
    ) -> list[Tensor]:
        scores = logits.log_softmax(dim=1)
        if any(as_logits := [draw.sampling.scores_logits for draw in draws]):
            scores = torch.where(self._column(as_logits, np.bool_), logits, scores)
        ranks = 1 + (logits > logits.gather(1, tokens)).sum(dim=1)
        return [scores.gather(1, tokens)[:, 0], ranks, *scores.topk(min(top, logits.shape[1]))]


def _blocks(count: int) -> list[slice]:
    return [slice(first, first + SAMPLER_ROWS) for first in range(0, count, SAMPLER_ROWS)]


def _most_logprobs(draws: Sequence[Draw]) -> int | None:
    return max((d.top_logprobs for d in draws if d.top_logprobs is not None), default=None)


def read(draws: Sequence[Draw], tokens: Tensor, scored: list[Tensor]) -> list[Drawn]:
    """From copies of what `draw` made, once they have reached the host."""
    drawn, scores = [Drawn(token, 0.0, 0, [], []) for token in tokens.tolist()], iter(scored)
    for rows in _blocks(len(draws)):
        if _most_logprobs(draws[rows]) is not None:
            logprobs, ranks, tops, ids = (next(scores).tolist() for _ in range(4))
            for i, draw in enumerate(draws[rows]):
                top = draw.top_logprobs or 0
                token = drawn[rows.start + i].token
                drawn[rows.start + i] = Drawn(
                    token, logprobs[i], ranks[i], ids[i][:top], tops[i][:top]
                )
    return drawn
