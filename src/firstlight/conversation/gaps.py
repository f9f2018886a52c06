"""Writes into a conversation what its template would leave out: the tools, and earlier calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from firstlight.conversation.parsers.dialects import DIALECTS
from firstlight.conversation.tools import Tool, functions
from firstlight.inputs.chat import ChatTemplate
from firstlight.inputs.content import content_parts
from firstlight.inputs.history import Style, arguments_in, as_json

Messages = list[dict[str, Any]]


def fill_gaps(
    template: ChatTemplate, parser: str, tools: Sequence[Tool] | None, messages: Messages
) -> None:
    """`messages` have been normalised, so they are ours to change."""
    if parser == "kimi_k2":
        _number_calls(messages)
    if not template.writes_calls:
        for message in messages:
            _write_calls(message, parser)
    if tools and parser == "phi4_mini_json" and "<|/tool|>" in (template.source or ""):
        _system(messages)["tools"] = as_json(functions(tools))
    elif tools and parser in ("deepseek_v3", "deepseek_v31") and not template.writes_tools:
        _append(_system(messages), "\n\n", _offer(tools, parser))


def _number_calls(messages: Messages) -> None:
    """Kimi names a function only in its call's id, and copies the form of the ids that it sees."""
    ids, count = {}, 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            own = f"functions.{call['function'].get('name')}:{count}"
            ids[str(call.get("id"))], call["id"], count = own, own, count + 1
        if (answered := str(message.get("tool_call_id"))) in ids:
            message["tool_call_id"] = ids[answered]


def _write_calls(message: dict[str, Any], parser: str) -> None:
    """Moves its calls into its content, as the model wrote them."""
    called = [call["function"] for call in message.get("tool_calls", ())]
    calls = [(str(own.get("name")), arguments_in(own["arguments"], Style())) for own in called]
    if calls and (text := DIALECTS[parser].write(calls)):
        del message["tool_calls"]
        _append(message, "\n", text)


def _system(messages: Messages) -> dict[str, Any]:
    if messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": ""})
    return messages[0]


def _append(message: dict[str, Any], gap: str, text: str) -> None:
    if isinstance(content := message["content"], list):
        message["content"] = content + content_parts(text)
    else:
        message["content"] = f"{content}{gap}{text}" if content else text


def _offer(tools: Sequence[Tool], parser: str) -> str:
    """DeepSeek's templates leave it to the system message to list the tools."""
    entries = [
        f"### {own['name']}\nDescription: {own.get('description') or ''}\n\n"
        f"Parameters: {as_json(own.get('parameters') or {})}"
        for own in functions(tools)
    ]
    example = DIALECTS[parser].write([("tool_name", {"parameter": "value"})])
    advice = f"To call tools, write exactly this form, with one call after another:\n{example}"
    return "\n\n".join(["## Tools\nThese tools are available.", *entries, advice])
