"""Reads a command line in the spellings that vLLM accepts."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from firstlight.errors import refusal, show
from firstlight.settings import INERT_OPTIONS, OPTIONS, flag_name, values
from firstlight.settings.options import Option

_SHORT = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
}


def is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _resolve(name: str, known: Collection[str]) -> str:
    """Takes an unambiguous prefix for the whole name."""
    matches = [other for other in known if other.startswith(name)]
    return matches[0] if name not in known and len(matches) == 1 else name


def read_flags(
    words: Sequence[str],
    options: Mapping[str, Option],
    positional: str | None = None,
    short: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The text given for each option. Unknown ones are kept, to be refused with the rest."""
    given: dict[str, Any] = {}
    rest = list(words)
    while rest:
        word = rest.pop(0)
        if not is_flag(word):
            if positional is None or positional in given:
                raise refusal(
                    "stray-argument",
                    "This word belongs to no option",
                    found=show(word),
                    expected="an option, such as --port 8000",
                    fix="Put its option before it, or quote a value that has spaces.",
                )
            given[positional] = word
            continue
        flag, has_value, value = word.partition("=")
        flag = (short or {}).get(flag, flag)
        typed = flag.removeprefix("--").replace("-", "_") if flag.startswith("--") else flag
        name = _resolve(typed, options)
        negated = _resolve(typed.removeprefix("no_"), options)
        is_switch = negated in options and options[negated].read is values.boolean
        if name not in options and is_switch and not has_value:
            given[negated] = False
            continue
        read = options[name].read if name in options else None
        if has_value:
            given[name] = value
        elif read is values.boolean:
            given[name] = rest.pop(0) if rest and rest[0].lower() in ("true", "false") else True
        else:
            count = next((i for i, later in enumerate(rest) if is_flag(later)), len(rest))
            count = count if read is values.texts else min(count, 1)
            given[name] = rest[:count] if count > 1 else "".join(rest[:count])
            del rest[:count]
    return given


def read_engine_flags(
    words: Sequence[str], more: Mapping[str, Option] | None = None
) -> dict[str, Any]:
    return read_flags(words, {**OPTIONS, **INERT_OPTIONS, **(more or {})}, "model", _SHORT)


def describe_flags(options: Iterable[tuple[str, Option]], defaults: object = None) -> str:
    lines = []
    for name, option in options:
        switch = option.read is values.boolean
        usage = f"{flag_name(name)}, {flag_name('no_' + name)}" if switch else flag_name(name)
        default = getattr(defaults, name, None)
        note = f" Default: {str(default).lower()}." if default not in (None, "", ()) else ""
        lines.append(f"  {usage}")
        lines += textwrap.wrap(
            option.help + note, 80, initial_indent=" " * 6, subsequent_indent=" " * 6
        )
    return "\n".join(lines)
