"""POST /v1/chat/completions"""

from __future__ import annotations

from dataclasses import replace

from firstlight.conversation.chat import Conversation, Turn
from firstlight.conversation.events import CallDelta, Reasoning, Text
from firstlight.conversation.parsers import MessageParser
from firstlight.conversation.tools import NamedTool, ToolChoice
from firstlight.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from firstlight.errors import bad_field
from firstlight.inputs.history import final_text
from firstlight.server.openai.protocol import ChatBody, NamedToolChoice, TokenizeBody
from firstlight.server.openai.reply import Reply, finite, prompt_logprobs_json
from firstlight.server.service import Json, Service


def conversation_of(body: ChatBody | TokenizeBody, service: Service) -> Conversation:
    _, adapter = service.model_named(body.model)
    chat = Conversation(
        messages=body.messages or (),
        tools=body.tools,
        adapter=adapter,
        template=service.request_template(body.chat_template, adapter),
        variables=body.chat_template_kwargs,
        documents=body.documents,
        reasoning_effort=body.reasoning_effort,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        processor_kwargs=body.mm_processor_kwargs,
        add_special_tokens=bool(body.add_special_tokens),
    )
    if isinstance(body, TokenizeBody):
        return chat
    asked = body.tool_choice or "auto"
    choice: ToolChoice = asked if isinstance(asked, str) else NamedTool(asked.function.name)
    return replace(
        chat,
        tool_choice=choice,
        parallel_calls=body.parallel_tool_calls,
        cache_salt=body.cache_salt,
        keep_start=body.truncation_side == "right",
    )


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opens_with_empty_chunk = True  # OpenAI's client would count its logprobs twice
    body: ChatBody

    def __init__(self, body: ChatBody, service: Service) -> None:
        startup, (model, _) = service.startup, service.model_named(body.model)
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
            structured_outputs=body.constraint(),
        )
        self._turn = Turn(startup, conversation_of(body, service), params)
        super().__init__(body, model, [self._turn.request], service)
        last_role = body.messages[-1]["role"]
        self._role = service.settings.response_role if body.add_generation_prompt else last_role
        self._echo = final_text(body.messages) if body.echo and last_role == self._role else ""
        self._parsers: dict[int, MessageParser] = {}

    def prompt_fields(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if self.body.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs_json(output)
        return fields

    def choice(self, output: RequestOutput, piece: CompletionOutput, first: bool) -> Json:
        fields: Json = {}
        message: Json = {"content": piece.text}
        if not self._turn.is_only_text:
            if piece.index not in self._parsers:
                self._parsers[piece.index] = self._turn.parser()
            message = self._message(parser := self._parsers[piece.index], piece)
            # As in OpenAI's API, a call that was asked for by name ends with "stop".
            is_named = isinstance(self.body.tool_choice, NamedToolChoice)
            if piece.finish_reason == "stop" and parser.call_count and not is_named:
                fields["finish_reason"] = "tool_calls"
        if first:
            content = self._echo + (message.get("content") or "")
            absent = not content and not self.body.stream and message.keys() - {"content"}
            message |= {"role": self._role, "content": None if absent else content}
        logprobs = piece.logprobs and {
            "content": map(self._position, piece.token_ids, piece.logprobs)
        }
        return fields | {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _message(self, parser: MessageParser, piece: CompletionOutput) -> Json:
        message: Json = {}
        for event in parser.push(piece.text, last=piece.finished()):
            match event:
                case Reasoning(text) if self.body.include_reasoning:
                    message["reasoning"] = message["reasoning_content"] = text
                case Text(text):
                    message["content"] = text
                case CallDelta():
                    message.setdefault("tool_calls", []).append(self._call(event))
        return message

    def _call(self, delta: CallDelta) -> Json:
        index = {"index": delta.index} if self.body.stream else {}
        if delta.name is None:
            return index | {"function": {"arguments": delta.arguments}}
        function = {"name": delta.name, "arguments": delta.arguments}
        return index | {"id": delta.id, "type": "function", "function": function}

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
