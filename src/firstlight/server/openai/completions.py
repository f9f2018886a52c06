"""POST /v1/completions"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain

from firstlight.conversation.prompt import Prompt
from firstlight.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from firstlight.request.params import check_params
from firstlight.server.openai.protocol import CompletionBody
from firstlight.server.openai.reply import Reply, finite, prompt_logprobs_json
from firstlight.server.service import Json, Service


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, service: Service) -> None:
        startup, (model, adapter) = service.startup, service.model_named(body.model)
        # This is how clients score a text. The engine always makes a token, which we then drop.
        self._prompt_only = body.echo and body.max_tokens == 0
        self._offsets: Counter[tuple[str, int]] = Counter()
        scores_prompt = body.echo and body.prompt_logprobs is None
        params = body.sampling_params(
            startup.generation.defaults,
            max_tokens=1 if self._prompt_only else body.max_tokens,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if scores_prompt else body.prompt_logprobs,
            structured_outputs=body.constraint(),
        )
        rules = check_params(startup, params, adapter)
        keep_start = body.truncation_side == "right"
        requests = [
            Prompt(
                text,
                cache_salt=body.cache_salt,
                add_special_tokens=body.add_special_tokens,
                keep_start=keep_start,
            ).request(startup, rules, adapter)
            for text in body.prompts()
        ]
        super().__init__(body, model, requests, service)

    def completion_tokens(self) -> int:
        return 0 if self._prompt_only else super().completion_tokens()

    def choice(self, output: RequestOutput, piece: CompletionOutput, first: bool) -> Json:
        body = self.body
        fields: Json = {}
        if self._prompt_only:
            piece = CompletionOutput(piece.index)
            fields |= {"finish_reason": "length", "stop_reason": None}
            if body.return_token_ids:
                fields["token_ids"] = []
        text, tokens = piece.text, piece.token_ids
        runs: list[Iterable[Logprobs | None]] = [piece.logprobs or ()]
        if first and body.echo:
            prompt = output.prompt
            text = (
                self.tokenizer.decode(output.prompt_token_ids) if prompt is None else prompt
            ) + text
            tokens = output.prompt_token_ids + tokens
            runs.insert(0, output.prompt_logprobs or ())
        if first and body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if first and body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs_json(output)
        key = (output.request_id, piece.index)
        scored = None if body.logprobs is None else self._logprobs(key, tokens, runs)
        return fields | {"text": text, "logprobs": scored}

    def _logprobs(
        self, choice: tuple[str, int], tokens: Sequence[int], runs: list[Iterable[Logprobs | None]]
    ) -> Json:
        """`runs` together have a position for each token."""
        *offsets, self._offsets[choice] = accumulate(
            (self._characters(token) for token in tokens), initial=self._offsets[choice]
        )
        positions = zip(tokens, chain(*runs), strict=True)
        return {
            "tokens": map(self.token_name, tokens),
            "token_logprobs": (own and finite(own[token].logprob) for token, own in positions),
            "top_logprobs": (own and self._top(own) for own in chain(*runs)),
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """Counting the bytes that begin a character is right even where a token splits one."""
        return sum(byte & 0xC0 != 0x80 for byte in self.tokenizer.token_bytes(token))

    def _top(self, entries: Logprobs) -> Json:
        top: Json = {}
        for token, entry in entries.items():
            top.setdefault(self.token_name(token), finite(entry.logprob))
        return top
