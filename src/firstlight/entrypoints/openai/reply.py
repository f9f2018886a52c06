"""What the two generating routes share: the envelope of a reply, whole or streamed."""

from __future__ import annotations

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar

from firstlight.engine.outputs import CompletionOutput, Logprobs, RequestOutput, Update
from firstlight.engine.request import Request
from firstlight.entrypoints.openai.protocol import Body, StreamOptions
from firstlight.entrypoints.openai.service import Json, Service

# JSON has no minus infinity, and this is what OpenAI writes for it.
_LOWEST_LOGPROB = -9999.0


def finite(logprob: float) -> float:
    return max(logprob, _LOWEST_LOGPROB)


def prompt_logprobs_json(output: RequestOutput) -> list[Json | None] | None:
    def position(entries: Logprobs) -> Json:
        return {
            str(token): {
                "logprob": finite(e.logprob),
                "rank": e.rank,
                "decoded_token": e.decoded_token,
            }
            for token, e in entries.items()
        }

    if output.prompt_logprobs is None:
        return None
    return [position(entries) if entries else None for entries in output.prompt_logprobs]


class Reply(ABC):
    """A stream and a whole reply are made by the same `choice`, from pieces or from everything."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    opens_with_empty_chunk: ClassVar[bool] = False

    def __init__(self, body: Body, model: str, requests: list[Request], service: Service) -> None:
        self.body, self.requests, self.tokenizer = body, requests, service.startup.tokenizer
        self._head = {
            "id": self.id_prefix + secrets.token_hex(16),
            "created": int(time.time()),
            "model": model,
        }
        self._outputs = {r: RequestOutput.empty(str(i), r) for i, r in enumerate(requests)}
        self._options = body.stream_options or StreamOptions()
        if service.settings.enable_force_include_usage:
            self._options = StreamOptions(include_usage=True, continuous_usage_stats=True)

    @abstractmethod
    def choice(self, output: RequestOutput, piece: CompletionOutput, first: bool) -> Json:
        """The route's own fields for `piece`, which is the start of its choice if `first`."""

    def prompt_fields(self, output: RequestOutput) -> Json:
        """What the top level of a whole reply, or of a stream's first chunk, says of the prompt."""
        return {}

    def token_name(self, token: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.tokenizer.token_text(token)

    def add(self, update: Update) -> None:
        self._outputs[update.request].add(update)

    def whole(self) -> Json:
        outputs = list(self._outputs.values())
        choices = [
            self._choice(output, piece, True) for output in outputs for piece in output.outputs
        ]
        envelope = {**self._head, "object": self.whole_object, "choices": choices}
        return envelope | self.prompt_fields(outputs[0]) | {"usage": self._usage()}

    def chunks(self, updates: list[Update]) -> Iterator[Json]:
        for update in updates:
            output = self._outputs[update.request]
            first = not output.outputs[update.index].token_ids
            output.add(update)
            if first and self.opens_with_empty_chunk:
                opening = self._stream_chunk(
                    self._choice(output, CompletionOutput(update.index), first=True)
                )
                yield opening | self.prompt_fields(output) if update.index == 0 else opening
                first = False
            piece = CompletionOutput(update.index)
            piece.add(update)
            yield self._stream_chunk(self._choice(output, piece, first))

    def last_chunks(self) -> Iterator[Json]:
        if self._options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def summary(self) -> str:
        usage = self._usage()
        endings = {
            c.finish_reason or "abandoned" for o in self._outputs.values() for c in o.outputs
        }
        return (
            f"{self._head['id']}: {usage['prompt_tokens']} tokens in, "
            f"{usage['completion_tokens']} out, {' and '.join(sorted(endings))}"
        )

    def completion_tokens(self) -> int:
        return sum(len(c.token_ids) for output in self._outputs.values() for c in output.outputs)

    def _stream_chunk(self, choice: Json) -> Json:
        chunk = self._chunk([choice])
        if self._options.include_usage:
            chunk["usage"] = self._usage() if self._options.continuous_usage_stats else None
        return chunk

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._head, "object": self.chunk_object, "choices": choices}

    def _choice(self, output: RequestOutput, piece: CompletionOutput, first: bool) -> Json:
        common = {
            "index": int(output.request_id) * len(output.outputs) + piece.index,
            "finish_reason": piece.finish_reason,
            "stop_reason": piece.stop_reason,
        }
        ids = {"token_ids": piece.token_ids} if self.body.return_token_ids else {}
        return common | ids | self.choice(output, piece, first)

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt, completion = sum(len(o.prompt_token_ids) for o in outputs), self.completion_tokens()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(o.num_cached_tokens for o in outputs)},
        }
