"""A layout is a picture of how calls are written. Reading, writing and a grammar all follow it."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from firstlight.conversation.parsers.calls import Written
from firstlight.conversation.parsers.values import GEMMA_QUOTE
from firstlight.inputs.history import as_json

_FIELD = re.compile(r"\{(\w+)\}")
_MARKER = re.compile(r"(｜DSML｜|<(?!/?｜DSML)[^<> ]+>)")
# Lark for each field. `dialect_grammar` defines what else they name.
_FIELD_RULES = {
    "name": "NAME",
    "id": '"functions." NAME ":" /[0-9]{1,6}/',
    "call": "BLANK? json_call",
    "json": "BLANK? object",
    "gemma": "table",
    "python": '"(" (KEY "=" item (", " KEY "=" item)*)? ")"',
    "pairs": "pair*",
    "key": "KEY",
    "is_string": '("true" | "false")',
}
_WORD_RULES = r"""KEY: /[\w.$-]{1,256}/
NUMBER: /-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/"""
_GEMMA_RULES = """table: "{" (KEY ":" item ("," KEY ":" item)*)? "}"
item: string | NUMBER | "true" | "false" | "null" | table | "[" (item ("," item)*)? "]" """
_PYTHON_RULES = r"""STRING: /"([^"\\]|\\["'\\nrt])*"|'([^'\\]|\\["'\\nrt])*'/
item: STRING | NUMBER | /[Tt]rue|[Ff]alse|None|null/ | "[" (item (", " item)*)? "]" | table
table: "{" (STRING ": " item (", " STRING ": " item)*)? "}" """


@dataclass(frozen=True)
class Layout:
    """Text with fields in braces. Blanks between fields do not count when it is read.

    | Field | Holds |
    |---|---|
    | `{name}` | The function's name |
    | `{id}` | `functions.NAME:0`, which is the call's id too |
    | `{json}`, `{gemma}`, `{python}` | All the arguments, in that notation |
    | `{pairs}` | A `pair` for each argument, with `{key}`, perhaps `{is_string}`, and `{value}` |
    | `{call}` | A JSON object with the name and the arguments |
    """

    call: str
    pair: str = ""
    # Around a group of calls, and between two of them.
    start: str = ""
    end: str = ""
    between: str = ""

    @cached_property
    def call_parts(self) -> list[str]:
        """Text and fields by turns, with text first and last."""
        return _FIELD.split(self.call)

    @cached_property
    def pair_parts(self) -> list[str]:
        return _FIELD.split(self.pair)

    @cached_property
    def opener(self) -> str:
        """Its first tag, or else its first word or sign."""
        return str(re.findall(r"<[^>]*>|\w+|.", self.start or self.call)[0])

    @property
    def markers(self) -> list[str]:
        """Whatever may be a special token."""
        quote = GEMMA_QUOTE * ("{gemma}" in self.call)
        return _MARKER.findall(" ".join((self.start, self.call, self.pair, self.end, quote)))

    def write(self, calls: Sequence[Written]) -> str | None:
        """None for those notations that every template writes by itself."""
        if not {*self.call_parts[1::2]} <= {"name", "json", "call", "python"}:
            return None
        return self.start + self.between.join(self._written(*call) for call in calls) + self.end

    def _written(self, name: str, arguments: dict[str, object]) -> str:
        keywords = (
            f"{key}={value if isinstance(value, bool | None) else as_json(value)}"
            for key, value in arguments.items()
        )
        fields = {
            "name": name,
            "json": as_json(arguments),
            "call": as_json({"name": name, "arguments": arguments}),
            "python": f"({', '.join(keywords)})",
        }
        return _FIELD.sub(lambda field: fields[field[1]], self.call)

    def rules(self, markers: Sequence[str], several: bool) -> str:
        """Lark for an answer that is all calls."""

        def text(written: str, is_first: bool = False) -> str:
            symbols: list[str] = []
            for piece in filter(None, _MARKER.split(written)):
                symbols += ["BLANK?"] * (piece.startswith("<") and not (is_first and not symbols))
                own = json.dumps(piece, ensure_ascii=False)
                symbols.append(f"marker_{markers.index(piece)}" if piece in markers else own)
            return " ".join(symbols)

        def sequence(parts: Sequence[str], is_first: bool = False) -> str:
            return " ".join(
                _FIELD_RULES[part] if index % 2 else text(part, is_first and not index)
                for index, part in enumerate(parts)
            )

        def text_through(close: str) -> list[str]:
            """Its end may be spelt out, or have a special token, which no pattern matches."""
            pattern = re.escape(close).replace("/", r"\/")
            tail = text(close[close.index(_MARKER.findall(close)[0]) :], is_first=True)
            return [f"text: spelt | /(?s:.*)/ {tail}", f"spelt[lazy]: /(?s:.*){pattern}/"]

        gap = f"{text(self.between.strip())} BLANK?" if self.between.strip() else "BLANK?"
        more = f"({gap} call)*" * several
        rules = [
            f"start: {text(self.start, True)} {'BLANK?' * bool(self.start)} call {more} "
            + text(self.end),
            f"call: {sequence(self.call_parts, is_first=True)}",
            _WORD_RULES,
        ]
        if self.pair:
            rules += [f"pair: {sequence(self.pair_parts[:-2])} text"]
            rules += text_through(self.pair_parts[-1])
        if "{gemma}" in self.call:
            rules += [_GEMMA_RULES, f"string: {text(GEMMA_QUOTE, True)} text"]
            rules += text_through(GEMMA_QUOTE)
        return "\n".join(rules + [_PYTHON_RULES] * ("{python}" in self.call))
