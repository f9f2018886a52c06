"""POST /v1/chat/completions"""

from __future__ import annotations

import secrets
import string
from collections import Counter
from dataclasses import replace

from firstlight.conversation.parsers import MessageParser, parser_names
from firstlight.conversation.parsers.calls import Call
from firstlight.conversation.parsers.reasoning import start_of
from firstlight.engine.outputs import CompletionOutput, Logprobs, RequestOutput
from firstlight.errors import FirstlightError, RequestError, bad_field
from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN, ChatTemplate
from firstlight.inputs.content import pictures_in
from firstlight.inputs.history import final_text
from firstlight.request.images import check_count
from firstlight.request.params import check_params
from firstlight.request.request import make_request
from firstlight.server.openai.protocol import ChatBody, TokenizeBody, functions
from firstlight.server.openai.reply import Reply, finite, prompt_logprobs_json
from firstlight.server.openai.tools import tool_use
from firstlight.server.service import Json, Service


def _tools_shown(body: ChatBody | TokenizeBody, service: Service) -> list[Json] | None:
    is_unused = isinstance(body, ChatBody) and body.tool_choice == "none"
    is_excluded = is_unused and service.settings.exclude_tools_when_tool_choice_none
    return body.tools if functions(body.tools) and not is_excluded else None


def render(body: ChatBody | TokenizeBody, service: Service) -> str:
    check_count(service.startup.plan, len(pictures_in(body.messages or ())))
    settings, tools = service.settings, _tools_shown(body, service)
    template = service.startup.template_for(service.model_named(body.model)[1], bool(tools))
    if body.chat_template is not None:
        if not settings.trust_request_chat_template:
            fix = "Leave it out, or start with --trust-request-chat-template."
            raise bad_field("chat_template", found="a template", expected="none", fix=fix)
        try:
            template = ChatTemplate(body.chat_template, template.variables)
        except FirstlightError as error:
            raise RequestError(error.problems[0], "chat_template") from None
    effort = body.reasoning_effort or ""
    named = {
        "tools": tools,
        "documents": body.documents,
        "reasoning_effort": (settings.reasoning_effort_map or {}).get(effort, effort),
    }
    return template.render(
        body.messages or (),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        variables=(body.chat_template_kwargs or {}) | {k: v for k, v in named.items() if v},
        as_parts=settings.chat_template_content_format == "openai",
    )


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    opens_with_empty_chunk = True  # OpenAI's client would count its logprobs twice
    body: ChatBody

    def __init__(self, body: ChatBody, service: Service) -> None:
        startup, (model, adapter) = service.startup, service.model_named(body.model)
        if body.top_logprobs and not body.logprobs:
            fix = "Set logprobs to true."
            raise bad_field(
                "top_logprobs", found="no logprobs", expected="both or neither", fix=fix
            )
        source = startup.template_for(adapter, True).source or ""
        dialect, reasoning = parser_names(service.settings, source)
        self._tools = tools = tool_use(body, dialect, startup.tokenizer)
        limit = body.max_completion_tokens
        params = body.sampling_params(
            {"max_tokens": None, **startup.generation.defaults},
            max_tokens=body.max_tokens if limit is None else limit,
            logprobs=body.top_logprobs if body.logprobs else None,
            structured_outputs=tools.grammar,
        )
        prompt = render(body, service)
        last_text = final_text(body.messages)
        self._start = start = start_of(prompt, reasoning, last_text * body.continue_final_message)
        rules = check_params(startup, params, adapter)
        if tools.grammar:
            begun = tools.begun(start.answer)
            grammar = startup.grammars.compile(tools.grammar, tools.or_else, begun)
            rules = replace(rules, grammar=grammar)
            self._start = start._replace(answer=grammar.written)
        request = make_request(
            startup,
            prompt,
            rules,
            add_special_tokens=body.add_special_tokens,
            cache_salt=body.cache_salt,
            lora_request=adapter,
            thinking=start.thinking,
            markers=tools.markers + (THINK_OPEN, THINK_CLOSE) * (start.thinking is not False),
            keep_start=body.truncation_side == "right",
            pictures=pictures_in(body.messages),
            processor_kwargs=body.mm_processor_kwargs,
        )
        super().__init__(body, model, [request], service)
        last_role = body.messages[-1]["role"]
        self._role = service.settings.response_role if body.add_generation_prompt else last_role
        self._echo = last_text if body.echo and last_role == self._role else ""
        self._parsers: dict[int, MessageParser] = {}
        self._calls: Counter[int] = Counter()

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
        if self._start.thinking is not False or self._tools.make_parser:
            message = self._parse(piece)
            if piece.finish_reason == "stop" and self._calls[piece.index]:
                fields["finish_reason"] = self._tools.finish_reason
        if first:
            content = self._echo + (message.get("content") or "")
            absent = not content and not self.body.stream and message.keys() - {"content"}
            message |= {"role": self._role, "content": None if absent else content}
        logprobs = piece.logprobs and {
            "content": map(self._position, piece.token_ids, piece.logprobs)
        }
        return fields | {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _parse(self, piece: CompletionOutput) -> Json:
        if piece.index not in self._parsers:
            calls = self._tools.make_parser() if self._tools.make_parser else None
            self._parsers[piece.index] = MessageParser(self._start, calls)
        parsed = self._parsers[piece.index].push(piece.text, last=piece.finished())
        message: Json = {"content": parsed.content} if parsed.content else {}
        if parsed.reasoning and self.body.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = parsed.reasoning
        if calls_json := [made for call in parsed.calls if (made := self._call(piece.index, call))]:
            message["tool_calls"] = calls_json
        return message

    def _call(self, choice: int, call: Call) -> Json | None:
        if call.name is None:
            return {"index": self._calls[choice] - 1, "function": {"arguments": call.arguments}}
        if self._calls[choice] and not self.body.parallel_tool_calls:
            return None
        self._calls[choice] += 1
        index = {"index": self._calls[choice] - 1} if self.body.stream else {}
        # Mistral's templates take back only ids of nine letters and digits.
        call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
        return index | {"id": call_id, "type": "function", "function": call._asdict()}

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
