"""Grammars for tool calls. Forced ones are plain JSON, so they work with any template."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from firstlight.conversation.parsers.calls import Call, Dialect, Tools, json_calls
from firstlight.conversation.parsers.scans import Scan, json_end
from firstlight.grammar.sources import WHITESPACE, schema_text
from firstlight.settings import StructuredOutputsParams


def _arguments(schema: Mapping[str, Any], whitespace: str | None = None) -> str:
    """A function takes what it lists, so one that lists nothing gets an empty object."""
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    closed = {} if is_composed else {"additionalProperties": False}
    return "%json " + schema_text({"type": "object", **closed, **schema}, whitespace=whitespace)


def _opening(name: str) -> str:
    return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '


def named_grammar(schema: Mapping[str, Any]) -> StructuredOutputsParams:
    return StructuredOutputsParams(grammar=f"%llguidance {{}}\nstart: {_arguments(schema)}")


def required_grammar(tools: Tools, several: bool) -> StructuredOutputsParams:
    """Each schema is embedded whole, so that its references to its own $defs still hold."""
    rules = [
        "%llguidance {}",
        'start: "[" call (", " call)* "]"' if several else 'start: "[" call "]"',
        "call: " + " | ".join(f"call_{index}" for index in range(len(tools))),
    ]
    for index, (name, schema) in enumerate(tools.items()):
        opening = json.dumps(_opening(name), ensure_ascii=False)
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_arguments(schema)}")
    return StructuredOutputsParams(grammar="\n".join(rules))


def dialect_grammar(
    dialect: type[Dialect], tools: Tools, token_id: Callable[[str], int | None]
) -> StructuredOutputsParams:
    """Calls as the model writes them by itself. As ever with those, any arguments will do."""
    parts = {"name": {"enum": list(tools)}, dialect.arguments_key: {"type": "object"}}
    call = {"properties": parts, "required": list(parts)}
    rules = [
        "%llguidance {}",
        dialect.rules,
        f"json_call: {_arguments(call, WHITESPACE)}",
        f"object: {_arguments({'additionalProperties': True}, WHITESPACE)}",
        "NAME: " + " | ".join(json.dumps(name, ensure_ascii=False) for name in tools),
        f"BLANK: /{WHITESPACE}/",
    ]
    for index, marker in enumerate(dialect.markers):
        token, spelt = token_id(marker), json.dumps(marker, ensure_ascii=False)
        rules.append(f"marker_{index}: {spelt}" + ("" if token is None else f" | <[{token}]>"))
    return StructuredOutputsParams(grammar="\n".join(rules))


def begun_calls(answer: str) -> str:
    """What `answer` has of a call in JSON that is still open, as a list of calls would begin."""
    *_, last = re.split(r"</?tool_call>|\[TOOL_CALLS\]|<\|python_tag\|>", answer)
    return last.strip() and "[" + last.lstrip().removeprefix("[")


def begun_arguments(name: str, answer: str) -> str:
    return begun_calls(answer)[1:].removeprefix(_opening(name))


class Named:
    """All of the text is the arguments, so they are given out as they come."""

    def __init__(self, name: str) -> None:
        self._unsent: str | None = name
        self._written = ""

    def resume(self, written: str) -> None:
        self._written = written

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        text = (self._written + text).lstrip() if self._unsent else text
        if not text:
            return "", []
        name, self._unsent = self._unsent, None
        return "", [Call(name, text)]


class Required(Dialect):
    """[{"name": "f", "arguments": {}}, ...]"""

    openers = ("{",)
    padding = Dialect.padding + "[],"

    def scan(self, opener: str) -> Scan:
        return json_end(depth=1)

    def read(self, text: str) -> list[Call]:
        return json_calls(text)
