"""What the engine reports, and vLLM's classes that gather it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from firstlight.engine.request import Request
from firstlight.errors import Problem
from firstlight.settings import LoRARequest, RequestOutputKind


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


# The token at a position comes first, and then the likeliest others.
Logprobs = dict[int, Logprob]


@dataclass(slots=True)
class Update:
    """One more token of choice `index` of a request, or the `failure` that ended it."""

    request: Request
    index: int
    token: int
    text: str = ""
    logprobs: Logprobs | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    # These come with the first update of choice 0, which precedes every other choice's.
    prompt_logprobs: list[Logprobs | None] | None = None
    cached_tokens: int | None = None
    failure: Problem | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None

    def add(self, update: Update) -> None:
        self.text += update.text
        self.token_ids.append(update.token)
        self.finish_reason, self.stop_reason = update.finish_reason, update.stop_reason
        if update.logprobs is not None:
            self.logprobs = self.logprobs or []
            self.logprobs.append(update.logprobs)
            logprob = update.logprobs[update.token].logprob
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + logprob


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool = False
    num_cached_tokens: int = 0
    lora_request: LoRARequest | None = None

    @classmethod
    def empty(cls, request_id: str, request: Request) -> RequestOutput:
        outputs = [CompletionOutput(index) for index in range(request.params.n)]
        prompt = (request.prompt, request.prompt_token_ids, None)
        return cls(request_id, *prompt, outputs, lora_request=request.lora_request)

    def snapshot(self) -> RequestOutput:
        """A copy that later tokens do not change."""
        outputs = [
            replace(
                own, token_ids=list(own.token_ids), logprobs=own.logprobs and list(own.logprobs)
            )
            for own in self.outputs
        ]
        return replace(self, outputs=outputs)

    def add(self, update: Update) -> None:
        self.outputs[update.index].add(update)
        if update.cached_tokens is not None:
            self.prompt_logprobs = update.prompt_logprobs
            self.num_cached_tokens = update.cached_tokens
        if update.finish_reason:
            self.finished = all(output.finished() for output in self.outputs)


class Gatherer:
    """Turns one request's updates into the outputs that its `output_kind` asks for."""

    def __init__(self, request_id: str, request: Request) -> None:
        self.request, self._whole = request, RequestOutput.empty(request_id, request)

    def add(self, updates: Iterable[Update]) -> RequestOutput | None:
        whole, kind, pieces = (
            self._whole,
            self.request.params.output_kind,
            dict[int, CompletionOutput](),
        )
        for update in updates:
            whole.add(update)
            if kind is RequestOutputKind.DELTA:
                piece = pieces.setdefault(update.index, CompletionOutput(update.index))
                piece.add(update)
                piece.cumulative_logprob = whole.outputs[update.index].cumulative_logprob
        if kind is RequestOutputKind.DELTA:
            return replace(whole, outputs=list(pieces.values()))
        if whole.finished:
            return whole
        return whole.snapshot() if kind is RequestOutputKind.CUMULATIVE else None
