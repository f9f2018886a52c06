"""Reads the arguments of calls that are not written in JSON. Each function raises ValueError."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from firstlight.grammar.values import ANYTHING, Values

GEMMA_QUOTE = '<|"|>'
_WORDS = {"True": "true", "False": "false", "None": "null"}
_GEMMA_PART = re.compile(r"(?<=[{,])([^][{},:]+):|\w+")
_PYTHON_PART = re.compile(
    r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')|([\w.-]+)(\s*=)?|,\s*(?=[]})])""", re.DOTALL
)
_ESCAPE = re.compile(r"""\\([\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x\w{2}|u\w{4}|U\w{8})""", re.ASCII)


def typed(text: str, allowed: Values) -> Any:
    """Everything is written as text, so the schema says whether 007 is a string."""
    try:
        value = msgspec.json.decode(_WORDS.get(text.strip(), text))
    except (msgspec.DecodeError, RecursionError):
        return text
    if allowed == ANYTHING or (allowed.has(value) and isinstance(value, dict | list | None)):
        return value
    return text if allowed.has(text) or not allowed else value


def declared(text: str, is_string: bool, allowed: Values) -> Any:
    """The model says whether it is a string or JSON, which holds unless the schema disagrees."""
    with suppress(msgspec.DecodeError):
        value = text if is_string else msgspec.json.decode(text)
        if not allowed or allowed.has(value):
            return value
    return typed(text, allowed)


def gemma_object(text: str) -> Any:
    """{key:<|"|>text<|"|>,n:4}, whose strings have no escapes."""

    def as_json(part: re.Match[str]) -> str:
        return f"{json.dumps(part[1].strip())}:" if part[1] else _WORDS.get(part[0], part[0])

    pieces = text.split(GEMMA_QUOTE)
    if any('"' in piece for piece in pieces[::2]):
        raise ValueError("a string in the wrong quotes")
    pieces[::2] = [_GEMMA_PART.sub(as_json, piece) for piece in pieces[::2]]
    pieces[1::2] = map(json.dumps, pieces[1::2])
    return msgspec.json.decode("".join(pieces))


def python_keywords(text: str) -> Any:
    """(key='text', n=4). Unlike Python, it takes any word as a key, and line breaks in strings."""

    def as_json(part: re.Match[str]) -> str:
        string, word, is_key = part.groups("")
        if string:
            plain = _ESCAPE.sub(lambda own: own[0].encode().decode("unicode_escape"), string[1:-1])
            return json.dumps(plain)
        return f'"{word}":' if is_key else _WORDS.get(word, word)

    return msgspec.json.decode("{" + _PYTHON_PART.sub(as_json, text)[1:-1] + "}")
