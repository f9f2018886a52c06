"""How each family of models writes a tool call.

A new dialect is a `Layout`. The classes are for those whose models stray from their own form.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from functools import cached_property

from firstlight.conversation.parsers.calls import (
    Call,
    Dialect,
    Tools,
    Written,
    arguments_text,
    json_calls,
)
from firstlight.conversation.parsers.harmony import CALL_HEADER
from firstlight.conversation.parsers.layouts import Layout
from firstlight.conversation.parsers.reader import laid_out
from firstlight.conversation.parsers.scans import Scan, json_end, one_of, until
from firstlight.conversation.parsers.values import typed
from firstlight.grammar.values import Schema

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(Dialect):
    """<tool_call>{"name": "f", "arguments": {}}</tool_call>, whose first tag may be forgotten."""

    openers = (_OPEN, "{")
    markers = (_OPEN, _CLOSE)
    rules = "start: (marker_0 BLANK? json_call BLANK? marker_1 BLANK?)+"

    @staticmethod
    def write(calls: Sequence[Written]) -> str | None:
        return Layout(f"{_OPEN}\n{{call}}\n{_CLOSE}", between="\n").write(calls)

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
            arguments[key] = typed(written.removesuffix("\n"), schema.of_property(key))
        return Call(name, json.dumps(arguments, ensure_ascii=False))


def _deepseek(call: str, between: str = "") -> type[Dialect]:
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    start, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return laid_out(Layout(call, start=start, end=end, between=between))


def _listed(start: str, end: str = "", call: str = "{call}") -> Layout:
    return Layout(call, start=f"{start}[", end=f"]{end}", between=", ")


DIALECTS: dict[str, type[Dialect]] = {
    "hermes": Hermes,
    "llama3_json": Llama3,
    "mistral": Mistral,
    "qwen3_coder": Qwen3Coder,
    "qwen3_xml": Qwen3Coder,
    "gemma4": laid_out(
        Layout("<|tool_call>call:{name}{gemma}<tool_call|>"), stop="<|tool_response>"
    ),
    "openai": laid_out(Layout(CALL_HEADER + "{json}"), stop="<|call|>", several=False),
    "deepseek_v3": _deepseek("function<｜tool▁sep｜>{name}\n```json\n{json}\n```", "\n"),
    "deepseek_v31": _deepseek("{name}<｜tool▁sep｜>{json}"),
    "deepseek_v32": laid_out(
        Layout(
            '<｜DSML｜invoke name="{name}">{pairs}</｜DSML｜invoke>',
            '<｜DSML｜parameter name="{key}" string="{is_string}">{value}</｜DSML｜parameter>',
            start="<｜DSML｜function_calls>",
            end="</｜DSML｜function_calls>",
        )
    ),
    "granite": laid_out(_listed("<|tool_call|>"), _listed(_OPEN), _listed("")),
    "glm45": laid_out(
        Layout(
            "<tool_call>{name}{pairs}</tool_call>",
            "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
        ),
        stop="<|observation|>",
    ),
    "kimi_k2": laid_out(
        Layout(
            "<|tool_call_begin|>{id}<|tool_call_argument_begin|>{json}<|tool_call_end|>",
            start="<|tool_calls_section_begin|>",
            end="<|tool_calls_section_end|>",
        )
    ),
    "minimax_m2": laid_out(
        Layout(
            '<invoke name="{name}">{pairs}</invoke>',
            '<parameter name="{key}">{value}</parameter>',
            start="<minimax:tool_call>",
            end="</minimax:tool_call>",
        )
    ),
    "phi4_mini_json": laid_out(
        _listed("<|tool_call|>", "<|/tool_call|>"), _listed("functools"), _listed("")
    ),
    "lfm2": laid_out(_listed("<|tool_call_start|>", "<|tool_call_end|>", "{name}{python}")),
}
# What gives each away in a chat template, most particular first. It must have all of a row.
_SIGNS = [
    ("gemma4", "<|tool_call>"),
    ("openai", "<|channel|>final"),
    ("deepseek_v32", "｜DSML｜", "function_calls>"),
    ("deepseek_v3", "<｜tool▁sep｜>", "```json"),
    ("deepseek_v31", "<｜tool▁sep｜>"),
    ("glm45", _OPEN, "<arg_key>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "<|im_start|>", "List of tools: "),
    ("phi4_mini_json", "<|/tool|>"),
    ("phi4_mini_json", "functools["),
    ("qwen3_coder", "<function="),
    ("granite", "<|start_of_role|>", "<|tool_call|>"),
    ("hermes", _OPEN),
    ("mistral", "[TOOL_CALLS]"),
    ("llama3_json", "<|python_tag|>"),
    ("llama3_json", "<|eom_id|>"),
    ("llama3_json", '"parameters": dictionary'),
]


def dialect_for_template(template: str) -> str | None:
    return next((name for name, *signs in _SIGNS if all(own in template for own in signs)), None)
