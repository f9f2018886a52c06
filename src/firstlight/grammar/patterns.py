"""Rewrites a JavaScript or Python pattern for llguidance, whose dialect has no look-arounds."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_QUANTIFIER = r"(?:[?*+]|\{\d+,?\d*\}|\{,\d+\})"
_TOKEN = re.compile(
    rf"""( \[\^?(?:\\.|[^\]\\])*\]
         | \\(?:[pPu]\{{[^}}]*\}}|k<\w+>|u[0-9a-fA-F]{{4}}|x[0-9a-fA-F]{{2}}|.)
         | \(\?(?:P=\w+|[a-z]+)\)
         | \((?:\?(?:<?[=!]|P?<\w+>|[a-z-]*:))?
         | . ) ({_QUANTIFIER}?) [?+]?""",
    re.DOTALL | re.VERBOSE,
)
_SPELLINGS = {"[^]": r"[\s\S]", "\\A": "^", "\\Z": "$", "\\z": "$", "\\0": r"\x00"}
_SPELLINGS |= {"\\<": "<", "\\>": ">", "{": r"\{"}
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")


class _Item(NamedTuple):
    text: str  # an atom, or the opening of a group
    times: str
    group: list[list[_Item]] | None = None


class Option(NamedTuple):
    """A string takes it by matching the pattern and all of the conditions."""

    pattern: str = ""
    conditions: tuple[str, ...] = ()
    # Whether `pattern` can match in more than one place or length.
    floats: bool = True


def _class(text: str) -> str:
    """Rust gives [, && and ~~ meanings within a class, and refuses the hyphen of [\\w-.]."""

    def escaped(found: re.Match[str]) -> str:
        return found[1] or found[0][:-1] + "\\" + found[0][-1]

    return "[" + re.sub(r"\\[wdsWDS]-|-(?=\\[wdsWDS])|[\[&~]|(\\.)", escaped, text[1:])


def _parse(tokens: Iterator[re.Match[str]]) -> tuple[list[list[_Item]], str]:
    """The alternatives up to a closing parenthesis, and its quantifier."""
    alternatives: list[list[_Item]] = [[]]
    for token in tokens:
        text, times = _SPELLINGS.get(token[1], token[1]), token[2].replace("{,", "{0,")
        if text == ")":
            return alternatives, times
        if text == "|":
            alternatives.append([])
        elif text.startswith("(") and not text.endswith(")"):
            group, times = _parse(tokens)
            alternatives[-1].append(_Item("(?:" if text.endswith(">") else text, times, group))
        else:
            alternatives[-1].append(_Item(_class(text) if text.startswith("[") else text, times))
    return alternatives, ""


def _looks(item: _Item) -> bool:
    return item.text in _LOOKS or any(_looks(i) for items in item.group or () for i in items)


def _other(item: _Item) -> str:
    """Any character that the item does not match."""
    if item.text.startswith("["):
        return "[" + item.text[2:] if item.text[1] == "^" else "[^" + item.text[1:]
    return r"\n" if item.text == "." else f"[^{item.text}]"


def _complement(items: list[_Item]) -> list[str] | None:
    """What text may begin with so as not to match, for the forms that people write."""
    if any(item.group or re.match(r"\\[1-9bBk]|\(", item.text) for item in items):
        return None
    texts, times = [item.text for item in items], [item.times for item in items]
    if times == ["*", ""] and texts[1] == "$":
        return [f"{texts[0]}*{_other(items[0])}"]
    if times == ["*", ""] and texts[0] == ".":
        return [f"{_other(items[1])}*$"]
    if times == ["*", "", ""] and texts[0] == "." and texts[1] == texts[2]:
        return [f"(?:{texts[1]}?{_other(items[1])})*{texts[1]}?$"]
    if any(times):
        return None
    return [
        "".join(texts[:i]) + ending
        for i, item in enumerate(items)
        for ending in ([r"[\s\S]"] if item.text == "$" else ["$", _other(item)])
    ]


class Rewritten:
    """`options` allow every string that the pattern does, and if `is_exact`, no other."""

    def __init__(self, pattern: str) -> None:
        self.is_exact = True
        self.options = self._expand(_parse(_TOKEN.finditer(pattern))[0], Option())

    def _expand(self, alternatives: list[list[_Item]], start: Option) -> list[Option]:
        found = []
        for items in alternatives:
            options = [start]
            for item in items:
                options = [longer for option in options for longer in self._add(item, option)]
            found += options
        return found

    def _add(self, item: _Item, option: Option) -> list[Option]:
        pattern, conditions, floats = option
        if item.group and item.text in ("(?=", "(?!"):
            # A condition is matched on its own, so it may find another place than the pattern did.
            self.is_exact &= not floats
            return [Option(pattern, (*conditions, *self._conditions(item, pattern)), floats)]
        if item.group and _looks(item) and item.text in ("(", "(?:") and item.times in ("", "?"):
            return self._expand(item.group + [[]] * len(item.times), option)
        if item.text == "^" and not pattern:
            return [Option("^", conditions, floats=False)]
        floats |= bool(item.group) or not re.fullmatch(r"(\{\d+\})?", item.times)
        return [Option(pattern + self._text([item]), conditions, floats)]

    def _conditions(self, look: _Item, before: str) -> Iterator[str]:
        bodies = [
            [item for item in items if (item.text, before) != ("^", "^")]
            for items in look.group or ()
        ]
        if look.text == "(?=":
            yield "|".join(before + self._text(items) for items in bodies)
            return
        for items in bodies:
            if endings := _complement(items):
                yield "|".join(before + ending for ending in endings)
            else:
                self.is_exact = False

    def _text(self, items: list[_Item]) -> str:
        """With what cannot be written left out, or widened."""
        pieces = []
        for text, times, group in items:
            if text in (*_LOOKS, "\\b", "\\B"):
                self.is_exact = False
            elif re.match(r"\\[1-9k]|\(\?P=", text):
                self.is_exact = False
                pieces.append(r"[\s\S]*")
            else:
                inside = "|".join(map(self._text, group)) + ")" if group else ""
                pieces.append(text + inside + times)
        return "".join(pieces)
