"""Tells a model's reasoning, its answer and its tool calls apart as they are written.

A whole reply goes through the same parsers as a stream, and how the text is cut never matters.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from firstlight.engine.parsers.calls import Call, CallParser
from firstlight.engine.parsers.reasoning import ReasoningParser


@dataclass
class Parsed:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class MessageParser:
    def __init__(self, reasoning: ReasoningParser | None, calls: CallParser | None) -> None:
        self._reasoning, self._calls = reasoning, calls

    def push(self, text: str, *, last: bool) -> Parsed:
        parsed = Parsed(content=text)
        if self._reasoning:
            parsed.reasoning, parsed.content = self._reasoning.push(text, last)
        if self._calls:
            parsed.content, parsed.calls = self._calls.push(parsed.content, last)
        return parsed
