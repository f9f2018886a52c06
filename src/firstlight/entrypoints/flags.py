"""Reads a command line in the spellings that vLLM accepts."""

from __future__ import annotations

import json
import logging
import os
import re
import textwrap
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from firstlight.checkpoint.config import parse_object
from firstlight.errors import refusal, show
from firstlight.settings import EVERY_OPTION, flag_name, values
from firstlight.settings.option import Option

logger = logging.getLogger("firstlight")

CONFIG = {"config": Option(values.text, "A YAML file of flags. The command line wins over it.")}
_SHORT = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-O": "--optimization-level",
    "-cc": "--compilation-config",
}
_SEVERAL = (values.texts, values.api_keys, values.named_paths)
_MAX_DOTS = 32
OPTIONS_VARIABLE = "FIRSTLIGHT_OPTIONS"


def is_flag(word: str) -> bool:
    return re.match(r"--|-[A-Za-z]", word) is not None


def _resolve(name: str, known: Collection[str]) -> str:
    """Takes an unambiguous prefix for the whole name."""
    matches = [other for other in known if other.startswith(name)]
    return matches[0] if name not in known and len(matches) == 1 else name


def _option_named(typed: str, options: Mapping[str, Option]) -> tuple[str, bool]:
    """The option that was meant, and whether it is a switch in its --no- form."""
    typed = typed.replace("-", "_")
    name, negated = _resolve(typed, options), _resolve(typed.removeprefix("no_"), options)
    is_switch = negated in options and options[negated].read is values.boolean
    return (negated, True) if name not in options and is_switch else (name, False)


def _with_key(earlier: Any, keys: Sequence[str], text: str) -> dict[str, Any]:
    """--x.a.b 1 sets {"a": {"b": 1}}, and --x.a+ b,c appends to a list."""
    whole = dict(earlier) if isinstance(earlier, Mapping) else {}
    key = keys[0].removesuffix("+")
    if len(keys) > 1:
        whole[key] = _with_key(whole.get(key), keys[1:], text)
    elif key != keys[0]:
        items = whole[key] if isinstance(whole.get(key), list) else []
        whole[key] = items + list(map(_as_json, str(text).split(",")))
    else:
        whole[key] = _as_json(text)
    return whole


def _as_json(text: Any) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (TypeError, ValueError, RecursionError):
        return text


def _set(given: dict[str, Any], name: str, value: Any) -> None:
    if name in given:
        logger.warning("%s is given more than once. The last one counts.", show(flag_name(name)))
    given[name] = value


def read_flags(
    words: Sequence[str],
    options: Mapping[str, Option],
    positional: str | None = None,
    short: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """The text given for each option. Unknown ones are kept, to be refused with the rest."""
    given: dict[str, Any] = {}
    rest = [re.sub(r"^-O(?=\d$)", "-O=", word) for word in reversed(words)]
    while rest:
        word = rest.pop()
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
        flag, has_value, text = word.partition("=")
        flag, *keys = flag.split(".", _MAX_DOTS)
        flag = (short or {}).get(flag, flag)
        name, negated = _option_named(flag[2:], options) if flag[:2] == "--" else (flag, False)
        read = options[name].read if name in options else None
        value: Any = text
        if read is values.boolean and not has_value:
            value = rest.pop() if rest and rest[-1].lower() in ("true", "false") else True
        elif not has_value:
            taken: list[str] = []
            while rest and not is_flag(rest[-1]) and (read in _SEVERAL or not taken):
                taken.append(rest.pop())
            value = taken if len(taken) > 1 else "".join(taken)
        if keys:
            given[name] = _with_key(_as_json(given.get(name)), keys, value)
        else:
            _set(given, name, _opposite(value) if negated else value)
    return given


def _opposite(value: Any) -> Any:
    try:
        return not values.boolean(value)
    except ValueError:
        return value


def read_engine_flags(
    words: Sequence[str],
    more: Mapping[str, Option] | None = None,
    short: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """With those of any --config file beneath them."""
    options = {**EVERY_OPTION, **(more or {})}
    given = read_flags(words, options | CONFIG, "model", {**_SHORT, **(short or {})})
    if "config" not in given:
        return given
    from firstlight.entrypoints.config_file import read_config_file

    in_file: dict[str, Any] = {}
    for key, value in read_config_file(Path(os.path.expanduser(str(given.pop("config"))))):
        name, negated = _option_named(key.removeprefix("--"), options)
        _set(in_file, name, _opposite(value) if negated else value)
    return in_file | given


def inherited_options() -> dict[str, Any]:
    """Those of a `firstlight as-vllm` that this process runs under."""
    return parse_object(Path(OPTIONS_VARIABLE), os.environ.get(OPTIONS_VARIABLE) or "{}")


def from_environment() -> dict[str, Any]:
    """The options that vLLM's variables stand for. Flags win over them."""
    given = inherited_options()
    if key := os.environ.get("VLLM_API_KEY"):
        given["api_key"] = key
    if (gib := os.environ.get("VLLM_CPU_KVCACHE_SPACE", "")) not in ("", "0"):
        given["kv_cache_memory_bytes"] = f"{gib}G"
    return given


def describe_flags(options: Iterable[tuple[str, Option]], defaults: object = None) -> str:
    lines = []
    for name, option in options:
        switch = option.read is values.boolean
        usage = f"{flag_name(name)}, {flag_name('no_' + name)}" if switch else flag_name(name)
        lines.append(f"  {usage}")
        text = option.help + default_note(getattr(defaults, name, None))
        lines += textwrap.wrap(text, 80, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return "\n".join(lines)


def default_note(default: object) -> str:
    is_unset = default is None or default is False or default in ("", ())
    return "" if is_unset else f" Default: {str(default).lower()}."
