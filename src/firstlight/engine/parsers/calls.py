"""Finds tool calls in text. A dialect says where one begins and ends, and how to read it."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

import msgspec

from firstlight.engine.text import undecided_from

# Each tool's name, and the JSON schema of its parameters.
Tools = Mapping[str, Mapping[str, Any]]
_STRING = r'"(?:[^"\\]|\\.)*(?:"|\\?\Z)'


class Call(NamedTuple):
    """With no name, it is more of the last call's arguments."""

    name: str | None
    arguments: str


class CallParser(Protocol):
    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """The content and the calls that are now certain."""


def outside_strings(pattern: str, text: str, start: int = 0) -> list[re.Match[str]]:
    """The matches that are not within a JSON string."""
    found = re.compile(rf"{_STRING}|({pattern})", re.DOTALL).finditer(text, start)
    return [match for match in found if match[1]]


def end_of_json(text: str, start: int = 0) -> int | None:
    """Where the first object or array from `start` is closed."""
    depth = 0
    for match in outside_strings(r"[\[\]{}]", text, start):
        depth += 1 if match[1] in "[{" else -1
        if depth <= 0:
            return match.end()
    return None


class _Written(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


def arguments_text(raw: bytes) -> str:
    """As the model wrote them. Some write null, or the object as a string."""
    value = msgspec.json.decode(raw or b"null")
    if isinstance(value, str):
        return arguments_text(value.encode())
    if not isinstance(value, dict | None):
        raise ValueError("arguments must be an object")
    return "{}" if value is None else raw.decode().strip()


def json_calls(text: str) -> list[Call]:
    """One {"name": ..., "arguments": ...}, or a list of them."""
    written = msgspec.json.decode(text, type=_Written | list[_Written])
    return [
        Call(one.name, arguments_text(bytes(one.arguments or one.parameters)))
        for one in (written if isinstance(written, list) else [written])
    ]


class Dialect(ABC):
    """A call is given out whole, once it has been read. Text that turns out to be none is content,
    so nothing that the model wrote is lost. Only blanks around calls are dropped."""

    openers: ClassVar[tuple[str, ...]]
    # Tokens that must be seen even if the tokenizer calls them special.
    markers: ClassVar[tuple[str, ...]] = ()
    # What may stand between calls.
    padding: ClassVar[str] = " \t\r\n"

    def __init__(self, tools: Tools) -> None:
        self.tools = tools
        self._held = self._blanks = ""
        self._in_call = self._has_content = self._follows_call = False

    @abstractmethod
    def end(self, text: str) -> int | None:
        """Where the call that `text` begins with ends. More text must not change the answer."""

    @abstractmethod
    def read(self, text: str) -> list[Call]:
        """It may lack its closing tag, if the output ended there. Raises ValueError."""

    def may_open(self) -> bool:
        return True

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        self._held += text
        content, calls = "", list[Call]()
        # Every call ends in one of these, so a long one is not scanned again for each token.
        if self._in_call and not last and not re.search(r"[>}\]]", text):
            return content, calls
        while self._held:
            if not self._in_call:
                content += self._take_content(last)
                if not self._in_call:
                    break
            end = self.end(self._held) or (len(self._held) if last else None)
            if end is None:
                break
            written, self._held, self._in_call = self._held[:end], self._held[end:], False
            try:
                found = self.read(written)
            except (ValueError, RecursionError, msgspec.DecodeError):
                found = []
            if found and all(call.name for call in found):
                calls += found
                self._blanks, self._follows_call = "", True
            else:
                content += self._as_content(written)
        if last and not self._follows_call:
            content += self._blanks
        return content, calls

    def _take_content(self, last: bool) -> str:
        held = self._held
        places = [at for opener in self.openers if (at := held.find(opener)) >= 0]
        cut = min(places, default=len(held) if last else undecided_from(held, self.openers))
        content = self._as_content(held[:cut])
        self._held, self._in_call = held[cut:], bool(places)
        if not self.may_open():
            content += self._as_content(self._held)
            self._held, self._in_call = "", False
        return content

    def _as_content(self, text: str) -> str:
        body = text.rstrip(self.padding)
        if not body:
            self._blanks += text
            return ""
        content, self._blanks = self._blanks + body, text[len(body) :]
        self._has_content, self._follows_call = True, False
        return content
