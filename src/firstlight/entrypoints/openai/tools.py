"""From a chat request's tools and tool_choice to a grammar and a parser."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from firstlight.engine.parsers import forced
from firstlight.engine.parsers.calls import CallParser
from firstlight.engine.parsers.dialects import DIALECTS
from firstlight.entrypoints.openai.protocol import ChatBody, functions
from firstlight.errors import bad_field, listing, show
from firstlight.settings import StructuredOutputsParams


class ToolUse(NamedTuple):
    make_parser: Callable[[], CallParser] | None = None
    grammar: StructuredOutputsParams | None = None
    markers: tuple[str, ...] = ()
    # As in OpenAI's API, a call that was asked for by name ends with "stop".
    finish_reason: str = "tool_calls"


def tool_use(body: ChatBody, dialect: str | None) -> ToolUse:
    tools = {f["name"]: f.get("parameters") or {} for f in functions(body.tools)}
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse()
    if choice == "auto":
        if dialect is None:
            raise bad_field(
                "tool_choice",
                found="auto, for a model whose way of calling tools is not known",
                expected="required, none or a named function",
                fix="Use one of those, or start with --tool-call-parser.",
            )
        kind = DIALECTS[dialect]
        return ToolUse(lambda: kind(tools), markers=kind.markers)
    if not tools:
        raise bad_field("tool_choice", found="no tools", expected="some to choose from")
    if isinstance(choice, str):
        grammar = forced.required_grammar(tools, several=body.parallel_tool_calls)
        return ToolUse(lambda: forced.Required(tools), grammar)
    if (name := choice.function.name) not in tools:
        raise bad_field("tool_choice", found=show(name), expected=listing(map(show, tools)))
    grammar = forced.named_grammar(tools[name])
    return ToolUse(lambda: forced.Named(name), grammar, finish_reason="stop")
