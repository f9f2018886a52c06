"""How each family of models writes a tool call."""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import Any

import msgspec

from firstlight.conversation.parsers.calls import Call, Dialect, Tools, arguments_text, json_calls
from firstlight.conversation.parsers.scans import Scan, json_end, one_of, until
from firstlight.grammar.values import ANYTHING, Schema, Values

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>, whose first tag may be forgotten."""

    openers = (_OPEN, "{")
    markers = (_OPEN, _CLOSE)
    rules = "start: (marker_0 BLANK? json_call BLANK? marker_1 BLANK?)+"

    @cached_property
    def _beginnings(self) -> list[str]:
        return ['"arguments":', *(f'"name":"{name}"' for name in self.tools)]

    def scan(self, opener: str) -> Scan:
        if opener == _OPEN:
            return (yield from until(_CLOSE, in_json=True))
        # Other JSON is let go at once, so that it still streams.
        return (
            (yield from one_of(self._beginnings))
            or (yield from json_end(depth=1))
            or (yield from one_of([_CLOSE]))
        )

    def read(self, text: str) -> list[Call]:
        is_tagged = text.startswith(_OPEN) or text.endswith(_CLOSE)
        return json_calls(text.removeprefix(_OPEN).removesuffix(_CLOSE)) if is_tagged else []


class Llama3(Dialect):
    """{"name": "f", "parameters": {}}, as the whole answer. Semicolons part several."""

    openers = ("<|python_tag|>", "{")
    markers = openers[:1]
    padding = Dialect.padding + ";"
    rules = 'start: marker_0? json_call (";" BLANK? json_call)*'
    arguments_key = "parameters"

    def __init__(self, tools: Tools, *, whole_answer: bool = False) -> None:
        super().__init__(tools, whole_answer=True)
        self._beside_format = whole_answer

    def scan(self, opener: str) -> Scan:
        return json_end(depth=opener == "{")

    def read(self, text: str) -> list[Call]:
        calls = json_calls(text := text.removeprefix(self.openers[0]))
        # With nothing to mark a call, an answer in JSON that happens to have a name is not one.
        takes_arguments = re.search(r'"(parameters|arguments)"\s*:', text)
        signs = (takes_arguments, all(call.name in self.tools for call in calls))
        return calls if (all(signs) if self._beside_format else any(signs)) else []


class Mistral(Dialect):
    """[TOOL_CALLS][{"name": "f", "arguments": {}}], or in later models [TOOL_CALLS]f[ARGS]{}"""

    openers = ("[TOOL_CALLS]",)
    markers = (*openers, "[CALL_ID]", "[ARGS]")
    rules = """start: marker_0 BLANK? "[" json_call ("," BLANK? json_call)* "]" | named+
named: marker_0 NAME (marker_1 /[a-zA-Z0-9]{9}/)? marker_2? object"""
    _NAMED = re.compile(r"\[TOOL_CALLS\]\s*([\w.-]+)")

    def scan(self, opener: str) -> Scan:
        while (character := (yield)).isspace():
            pass
        if character not in "[{":
            while (character := (yield)) != "{":
                pass
        return (yield from json_end(depth=1))

    def read(self, text: str) -> list[Call]:
        if named := self._NAMED.match(text):
            return [Call(named[1], arguments_text(text[text.index("{") :].encode()))]
        return json_calls(text.removeprefix(self.openers[0]))


class Qwen3Coder(Dialect):
    """<tool_call><function=f><parameter=x>1</parameter></function></tool_call>"""

    openers = (_OPEN, "<function=")
    markers = (_OPEN, _CLOSE)
    rules = """start: (marker_0 BLANK? "<function=" NAME ">" body BLANK? marker_1 BLANK?)+
body[lazy]: /\\s*(<parameter=(?s:.*))?<\\/function>/"""
    _BETWEEN_FUNCTIONS = re.compile(r"(?<=</function>)\s*(?=<function=)")
    _FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
    _PARAMETER = re.compile(r"<parameter=([^>\n]{1,256})>\n?")

    def scan(self, opener: str) -> Scan:
        if opener == _OPEN:
            return (yield from until(f"</function>{_CLOSE}"))
        yield from until("</function>")
        return (yield from one_of([_CLOSE]))

    def read(self, text: str) -> list[Call]:
        text = text.removeprefix(_OPEN).removesuffix(_CLOSE).strip()
        return list(map(self._read_function, self._BETWEEN_FUNCTIONS.split(text)))

    def _read_function(self, text: str) -> Call:
        if not (function := self._FUNCTION.fullmatch(text)):
            raise ValueError("text beside the functions")
        name, (before, *parts) = function[1].strip(), self._PARAMETER.split(function[2])
        if before.strip():
            raise ValueError("text beside the parameters")
        schema, arguments = Schema(self.tools.get(name)), {}
        for key, written in zip(parts[::2], parts[1::2], strict=True):
            # Models do forget to close a parameter.
            if (closed := written.rstrip()).endswith("</parameter>"):
                written = closed.removesuffix("</parameter>")
            arguments[key] = _typed(written.removesuffix("\n"), schema.of_property(key))
        return Call(name, json.dumps(arguments, ensure_ascii=False))


def _typed(text: str, allowed: Values) -> Any:
    """Everything is written as text, so the schema says whether 007 is a string."""
    try:
        word = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
        value = msgspec.json.decode(word)
    except (msgspec.DecodeError, RecursionError):
        return text
    if allowed == ANYTHING or (allowed.has(value) and isinstance(value, dict | list | None)):
        return value
    return text if allowed.has(text) or not allowed else value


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
