"""Tells a model's reasoning, its answer and its tool calls apart as they are written.

A whole reply goes through the same parsers as a stream, and how the text is cut never matters.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from firstlight.conversation.parsers.calls import Call, CallParser
from firstlight.conversation.parsers.dialects import dialect_for_template
from firstlight.conversation.parsers.reasoning import ReasoningParser, Start, parser_for_template
from firstlight.settings import Settings


def parser_names(settings: Settings, template: str) -> tuple[str | None, str | None]:
    """Of the parsers for calls and for reasoning: those that were named, or the template's."""
    calls = settings.tool_call_parser or dialect_for_template(template)
    reasoning = settings.reasoning_parser or parser_for_template(template)
    return None if calls == "none" else calls, None if reasoning == "none" else reasoning


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageParser:
    def __init__(self, start: Start, calls: CallParser | None) -> None:
        self._reasoning, self._calls = ReasoningParser(start.thinking, start.half_tag), calls
        if calls:
            calls.resume(start.answer)

    def push(self, text: str, *, last: bool) -> Parsed:
        parsed = Parsed(*self._reasoning.push(text, last))
        if self._calls:
            parsed.content, parsed.calls = self._calls.push(parsed.content, last)
        return parsed
