"""Calls that a grammar forces. They are plain JSON, so they work with any template."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from firstlight.engine.grammar import schema_text
from firstlight.engine.parsers.calls import Call, Dialect, Tools, end_of_json, json_calls
from firstlight.settings import StructuredOutputsParams


def _arguments(schema: Mapping[str, Any]) -> str:
    """A function takes what it lists, so one that lists nothing gets an empty object."""
    is_composed = schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    closed = {} if is_composed else {"additionalProperties": False}
    return "%json " + schema_text({"type": "object", **closed, **schema}, whitespace=None)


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
        opening = json.dumps(
            f'{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": ', ensure_ascii=False
        )
        rules.append(f'call_{index}: {opening} arguments_{index} "}}"')
        rules.append(f"arguments_{index}: {_arguments(schema)}")
    return StructuredOutputsParams(grammar="\n".join(rules))


class Named:
    """All of the text is the arguments, so they are given out as they come."""

    def __init__(self, name: str) -> None:
        self._unsent: str | None = name

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        text = text.lstrip() if self._unsent else text
        if not text:
            return "", []
        name, self._unsent = self._unsent, None
        return "", [Call(name, text)]


class Required(Dialect):
    """[{"name": "f", "arguments": {}}, ...]"""

    openers = ("{",)
    padding = Dialect.padding + "[],"

    def end(self, text: str) -> int | None:
        return end_of_json(text)

    def read(self, text: str) -> list[Call]:
        return json_calls(text)
