"""POST /v1/chat/completions"""

from __future__ import annotations

from firstlight.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from firstlight.engine.request import make_request
from firstlight.engine.startup import Startup
from firstlight.entrypoints.openai.protocol import ChatBody
from firstlight.entrypoints.openai.reply import Json, Reply, finite, prompt_logprobs_json
from firstlight.errors import bad_field
from firstlight.inputs.chat import content_text


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opens_with_empty_chunk = True  # OpenAI's client would count its logprobs twice
    body: ChatBody

    def __init__(self, body: ChatBody, model: str, startup: Startup) -> None:
        if body.top_logprobs and not body.logprobs:
            fix = "Set logprobs to true."
            raise bad_field(
                "top_logprobs", found="no logprobs", expected="both or neither", fix=fix
            )
        limit = body.max_completion_tokens
        params = body.sampling_params(
            {"max_tokens": None, **startup.generation.defaults},
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=body.top_logprobs if body.logprobs else None,
        )
        prompt = startup.chat_template.render(
            body.messages,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=body.chat_template_kwargs,
        )
        request = make_request(
            startup,
            prompt,
            params,
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
        )
        super().__init__(body, model, [request], startup.tokenizer)
        last = body.messages[-1]
        self._role = "assistant" if body.add_generation_prompt else last["role"]
        echoes = body.echo and last["role"] == self._role
        self._echo = content_text(last.get("content")) if echoes else ""

    def prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs_json(output)
        return fields

    def choice(self, output: RequestOutput, piece: CompletionOutput, first: bool) -> Json:
        message = {"content": piece.text}
        if first:
            message = {"role": self._role, "content": self._echo + piece.text}
        logprobs = piece.logprobs and {
            "content": list(map(self._position, piece.token_ids, piece.logprobs))
        }
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _position(self, token: int, entries: Logprobs) -> Json:
        def describe(token: int) -> Json:
            return {
                "token": self.token_name(token),
                "logprob": finite(entries[token].logprob),
                "bytes": list(self.tokenizer.token_bytes(token)),
            }

        likeliest = sorted(entries, key=lambda other: entries[other].rank or 0)
        top = likeliest[: self.requests[0].logprobs]
        return describe(token) | {"top_logprobs": list(map(describe, top))}
