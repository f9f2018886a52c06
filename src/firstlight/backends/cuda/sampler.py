"""Samples tokens on the device. The requests decide what work is needed, never the logits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from firstlight.backends.cuda.device import CudaDevice
from firstlight.footprints.cuda import SCORED_ROWS
from firstlight.graph.batch import NO_TOKEN, Sample, Sampled

if TYPE_CHECKING:
    from firstlight.backends.cuda.torch_ops import TorchOps
    from firstlight.backends.cuda.triton_ops import TritonOps

Tensor = torch.Tensor
_LARGEST = torch.finfo(torch.float32).max
_MOST_IDS = 2**21  # in one upload


class Rules(NamedTuple):
    """What `adjust` does to a row. A history or a mask of -1 is none."""

    history: int
    mask: int
    # The step's rows whose tokens count as written, though the history does not have them yet.
    first_ahead: int
    end_ahead: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float


class Filters(NamedTuple):
    """How `draw` samples a row."""

    scale: float  # one over the temperature, or 0 if it is greedy
    floor: float  # the log of min_p
    top_k: int
    top_p: float
    uniform: float


_GREEDY = Filters(0, -math.inf, 0, 1, 0)


def _filters(sample: Sample) -> Filters:
    own = sample.sampling
    if not own.temperature:
        return _GREEDY
    # A scale of zero or infinity would turn some tokens into NaN.
    scale = min(max(1 / own.temperature, 1e-30), 1e30)
    floor = math.log(own.min_p) if own.min_p else -math.inf
    return Filters(scale, floor, own.top_k, own.top_p, sample.uniform)


def _is_adjusted(sample: Sample) -> bool:
    own = sample.sampling
    return bool(sample.history or sample.mask or sample.banned or own.allowed or own.bias_ids)


class Sampler:
    """A row of `histories` has, for each token, twice how often it was written, plus one if it is
    in the prompt."""

    def __init__(
        self, device: CudaDevice, kernels: TritonOps | TorchOps, histories: Tensor
    ) -> None:
        self._device, self._kernels, self._histories = device, kernels, histories

    def sample(
        self,
        logits: Tensor,
        samples: Sequence[Sample],
        rows: Sequence[int],
        inputs: Tensor,
        tokens: Tensor,
    ) -> list[Tensor]:
        """Fills in `tokens`, and gives what `read` needs for the samples that want logprobs.

        `inputs` are the step's tokens, and the samples have these `rows`. `logits` are lost.
        """
        lowest, highest = logits.aminmax(dim=1)
        self._remember(samples)
        # Raw logprobs need their logits unchanged, so such steps work on copies of a few rows.
        copies = any(
            own.top_logprobs is not None and not own.sampling.scores_processed and _is_adjusted(own)
            for own in samples
        )
        scored = []
        for block in _blocks(len(samples)) if copies else [slice(None)]:
            own, raw, chosen = samples[block], logits[block], tokens[block]
            x = raw.clone() if copies else raw
            if any(map(_is_adjusted, own)):
                self._adjust(x, own, rows[block], inputs)
            floors = self._choose(x, own, chosen)
            for part in _blocks(len(own)):
                if (top := _most_logprobs(own[part])) is not None:
                    shown = self._shown(raw[part], x[part], floors[part], own[part])
                    scored += self._score(shown, chosen[part].long()[:, None], own[part], top)
        tokens.masked_fill_(~(lowest.isfinite() & highest.isfinite()), NO_TOKEN)
        return scored

    def _table(self, values: Iterable[Any], dtype: type = np.float32) -> Tensor:
        return self._device.upload(np.array(list(values), dtype))

    def _places(self, ids: Iterable[tuple[int, Sequence[int]]]) -> Iterator[Tensor]:
        """Of each row's tokens, in flattened rows."""
        vocab = self._histories.shape[1]
        return self._joined(np.asarray(own, np.int64) + row * vocab for row, own in ids if own)

    def _joined(self, arrays: Iterable[NDArray[Any]]) -> Iterator[Tensor]:
        """In few uploads, none of them very large."""
        waiting, size = [], 0
        for array in arrays:
            waiting.append(array)
            if (size := size + len(array)) > _MOST_IDS:
                yield self._device.upload(np.concatenate(waiting))
                waiting, size = [], 0
        if waiting:
            yield self._device.upload(np.concatenate(waiting))

    def _remember(self, samples: Sequence[Sample]) -> None:
        if any(not own.history and (own.prompt_ids or own.output_ids) for own in samples):
            raise ValueError("penalties need a history on this backend")
        kept, counts = [(own.history, own) for own in samples if own.history], self._histories
        if new := [history.slot for history, _ in kept if history.is_new]:
            counts.index_fill_(0, self._table(new, np.int64), 0)
        for places in self._places([(history.slot, own.prompt_ids) for history, own in kept]):
            counts.view(-1).index_fill_(0, places, 1)
        for places in self._places([(history.slot, own.output_ids) for history, own in kept]):
            counts.view(-1).index_add_(0, places, counts.new_full(places.shape, 2))

    def _adjust(
        self, x: Tensor, samples: Sequence[Sample], rows: Sequence[int], inputs: Tensor
    ) -> None:
        vocab, rules, masks = x.shape[1], [], list[NDArray[np.uint8]]()
        biased = [(n, own.sampling) for n, own in enumerate(samples) if own.sampling.bias_ids]
        ids = self._places((n, own.bias_ids) for n, own in biased)
        values = (np.clip(own.bias_values, -_LARGEST, _LARGEST).astype("f4") for _, own in biased)
        for places, biases in zip(ids, self._joined(values), strict=True):
            x.view(-1).index_add_(0, places, biases)
        for sample, row in zip(samples, rows, strict=True):
            own, history, mask = sample.sampling, sample.history, _mask(sample, vocab)
            rules.append(
                Rules(
                    history.slot if history else -1,
                    -1 if mask is None else len(masks),
                    row + 1 - (history.ahead if history else 0),
                    row + 1,
                    min(max(own.repetition_penalty, 1e-30), 1e30),
                    own.frequency_penalty,
                    own.presence_penalty,
                )
            )
            masks += [] if mask is None else [mask]
        bits = self._table(masks or [[0]], np.uint8)
        self._kernels.adjust(x, self._table(rules), self._histories, bits, inputs)
        for places in self._places([(n, own.banned) for n, own in enumerate(samples)]):
            x.view(-1).index_fill_(0, places, -torch.inf)

    def _choose(self, x: Tensor, samples: Sequence[Sample], tokens: Tensor) -> Tensor:
        """Gives the log of the least weight that each row's filters keep."""
        filters, floors = list(map(_filters, samples)), x.new_full((len(x),), -torch.inf)
        if _GREEDY in filters:
            tokens.copy_(x.argmax(dim=1))
        if any(own.scale for own in filters):
            self._kernels.draw(x, self._table(filters), tokens, floors)
        if any(sample.given is not None for sample in samples):
            given = self._table((-1 if d.given is None else d.given for d in samples), np.int32)
            tokens.copy_(torch.where(given >= 0, given, tokens))
        return floors

    def _shown(self, raw: Tensor, x: Tensor, floors: Tensor, samples: Sequence[Sample]) -> Tensor:
        """The logits that logprobs are of."""
        if not any(keeps := [own.sampling.scores_processed for own in samples]):
            return raw
        scales = self._table(_filters(own).scale or 1 for own in samples)[:, None]
        is_out = (x - x.amax(dim=1, keepdim=True)).mul_(scales) < floors[:, None]
        x = (x * scales).clamp_(max=_LARGEST).masked_fill_(is_out, -torch.inf)
        return torch.where(self._table(keeps, np.bool_)[:, None], x, raw)

    def _score(
        self, logits: Tensor, tokens: Tensor, samples: Sequence[Sample], top: int
    ) -> list[Tensor]:
        scores = logits.log_softmax(dim=1)
        if any(as_logits := [sample.sampling.scores_logits for sample in samples]):
            scores = torch.where(self._table(as_logits, np.bool_)[:, None], logits, scores)
        ranks = 1 + (logits > logits.gather(1, tokens)).sum(dim=1)
        return [scores.gather(1, tokens)[:, 0], ranks, *scores.topk(min(top, logits.shape[1]))]


def _mask(sample: Sample, vocab: int) -> NDArray[np.uint8] | None:
    mask = np.frombuffer(sample.mask, np.uint8)[: -(-vocab // 8)] if sample.mask else None
    if not sample.sampling.allowed:
        return mask
    allowed = np.zeros(vocab, np.bool_)
    allowed[np.asarray(sample.sampling.allowed)] = True
    bits = np.packbits(allowed, bitorder="little")
    return bits if mask is None else bits & mask


def _blocks(count: int) -> list[slice]:
    return [slice(first, first + SCORED_ROWS) for first in range(0, count, SCORED_ROWS)]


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
