"""Harmony, in which gpt-oss writes its turn as several messages, each with a header."""

from __future__ import annotations

import re

from firstlight.engine.text import undecided_from
from firstlight.inputs.thinking import HARMONY, HARMONY_TURN

# Models order a call's header in several ways. The parser of calls is always given this one.
CALL_HEADER = (
    HARMONY_TURN + "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
)
_START, _BODY = "<|start|>", "<|message|>"
_NEXT = HARMONY.close + _START
_BEGINNINGS = (_START, "<|channel|>", _BODY, "to=")
_FINAL = HARMONY.lead.removeprefix(HARMONY_TURN)
_PLAIN_HEADERS = [turn + own for turn in ("", HARMONY_TURN) for own in (HARMONY.open, _FINAL)]
_LONGEST_HEADER = 512


class Channels:
    """Sorts messages by their headers. Analysis is reasoning; all else, with calls, is answer."""

    def __init__(self, thinking: bool, at_header: bool) -> None:
        self._thinking, self._at_header = thinking, at_header
        self._held = ""
        self._begun: set[bool] = set()
        self._parts: dict[bool, list[str]] = {}

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held, at = self._held + text, "", 0
        self._parts = {True: [], False: []}
        while at < len(text):
            at = (self._header if self._at_header else self._body)(text, at, last)
        return "".join(self._parts[True]), "".join(self._parts[False])

    def _header(self, text: str, at: int, last: bool) -> int:
        seen = text[at : at + _LONGEST_HEADER]
        header, body, _ = seen.partition(_BODY)
        opening = seen.lstrip()
        may_be = any(opening.startswith(own) or own.startswith(opening) for own in _BEGINNINGS)
        if may_be and not body and len(seen) < _LONGEST_HEADER:
            if not last:
                self._held = seen
                return len(text)
            if any(own.startswith(seen) for own in _PLAIN_HEADERS):  # it was cut short
                return len(text)
        self._at_header, self._thinking = False, False
        if not (may_be and body):
            return at
        if recipient := re.search(r"\bto=(functions\.)?([^\s<]+)", header):
            call = CALL_HEADER.format(name=recipient[2])
            self._parts[False].append(call if recipient[1] else header + body)
        else:
            self._thinking = "<|channel|>analysis" in header
            self._parts[self._thinking].append("\n" * (self._thinking in self._begun))
            self._begun.add(self._thinking)
        return at + len(header + body)

    def _body(self, text: str, at: int, last: bool) -> int:
        parts = self._parts[self._thinking]
        if (end := text.find(_NEXT, at)) >= 0:
            parts.append(text[at:end])
            self._at_header = True
            return end + len(HARMONY.close)
        rest = text[at:]
        cut = len(rest.removesuffix(HARMONY.close)) if last else undecided_from(rest, [_NEXT])
        parts.append(rest[:cut])
        self._held = rest[cut:]
        return len(text)
