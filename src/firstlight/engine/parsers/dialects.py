"""How each family of models writes a tool call."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec

from firstlight.engine.parsers.calls import (
    Call,
    Dialect,
    arguments_text,
    end_of_json,
    json_calls,
    outside_strings,
)

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>"""

    openers = (_OPEN,)
    markers = (_OPEN, _CLOSE)

    def end(self, text: str) -> int | None:
        return next((match.end() for match in outside_strings(_CLOSE, text)), None)

    def read(self, text: str) -> list[Call]:
        return json_calls(text.removeprefix(_OPEN).removesuffix(_CLOSE))


class Llama3(Dialect):
    """{"name": "f", "parameters": {}}, as the whole answer. Semicolons part several."""

    openers = ("<|python_tag|>", "{")
    markers = openers[:1]
    padding = Dialect.padding + ";"

    def may_open(self) -> bool:
        return not self._has_content

    def end(self, text: str) -> int | None:
        return end_of_json(text)

    def read(self, text: str) -> list[Call]:
        calls = json_calls(text := text.removeprefix(self.openers[0]))
        # With nothing to mark a call, an answer in JSON that happens to have a name is not one.
        takes_arguments = re.search(r'"(parameters|arguments)"\s*:', text)
        return calls if takes_arguments or all(call.name in self.tools for call in calls) else []


class Mistral(Dialect):
    """[TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models [TOOL_CALLS]f[ARGS]{}"""

    openers = ("[TOOL_CALLS]",)
    markers = (*openers, "[CALL_ID]", "[ARGS]")
    _NAMED = re.compile(r"\[TOOL_CALLS\]\s*([\w.-]+)[^{]*(?=\{)")

    def end(self, text: str) -> int | None:
        if not re.match(r"\[TOOL_CALLS\]\s*[\w.-]", text):
            return end_of_json(text, len(self.openers[0]))
        return (named := self._NAMED.match(text)) and end_of_json(text, named.end())

    def read(self, text: str) -> list[Call]:
        if named := self._NAMED.match(text):
            return [Call(named[1], arguments_text(text[named.end() :].encode()))]
        return json_calls(text.removeprefix(self.openers[0]))


class Qwen3Coder(Dialect):
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""

    openers = (_OPEN, "<function=")
    markers = (_OPEN, _CLOSE)
    _CALL = re.compile(r"<function=([^>\n]+)>(.*?)</function>(?=\s*(?:<function=|\Z))", re.DOTALL)
    # Models do forget to close a parameter.
    _PARAMETER = re.compile(
        r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?(?:</parameter>\s*(?=<parameter=|\Z)|(?=<parameter=)|\Z)",
        re.DOTALL,
    )

    def end(self, text: str) -> int | None:
        closing = rf"</function>\s*{_CLOSE}" if text.startswith(_OPEN) else "</function>"
        return (match := re.search(closing, text)) and match.end()

    def read(self, text: str) -> list[Call]:
        text = text.removeprefix(_OPEN).removesuffix(_CLOSE)
        if self._CALL.sub("", text).strip():
            raise ValueError("text beside the functions")
        return [self._call(name.strip(), body) for name, body in self._CALL.findall(text)]

    def _call(self, name: str, body: str) -> Call:
        if self._PARAMETER.sub("", body).strip():
            raise ValueError("text beside the parameters")
        schemas = self.tools.get(name, {}).get("properties")
        schemas = schemas if isinstance(schemas, dict) else {}
        found = self._PARAMETER.findall(body)
        arguments = {key: _typed(text, schemas.get(key)) for key, text in found}
        return Call(name, json.dumps(arguments, ensure_ascii=False))


def _typed(text: str, schema: Any) -> Any:
    """Everything is written as text, so the schema says whether 007 is a string."""
    options = [schema] if isinstance(schema, Mapping) else [{"type": "string"}]
    options += [
        o for k in ("anyOf", "oneOf") if isinstance(own := options[0].get(k), list) for o in own
    ]
    types = json.dumps([option.get("type") for option in options if isinstance(option, Mapping)])
    word = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if '"string"' in types:
        return None if '"null"' in types and word == "null" else text
    try:
        return msgspec.json.decode(word)
    except msgspec.DecodeError:
        return text


DIALECTS: dict[str, type[Dialect]] = {
    "hermes": Hermes,
    "llama3_json": Llama3,
    "mistral": Mistral,
    "qwen3_coder": Qwen3Coder,
    "qwen3_xml": Qwen3Coder,
}
# What gives each away in a chat template, most particular first.
_SIGNS = {
    "<function=": "qwen3_coder",
    _OPEN: "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|python_tag|>": "llama3_json",
    "<|eom_id|>": "llama3_json",
    '"parameters": dictionary': "llama3_json",
}


def dialect_for_template(template: str) -> str | None:
    return next((name for sign, name in _SIGNS.items() if sign in template), None)
