"""Settings, written back as the command that asks for them."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from typing import Any

from firstlight.settings import values
from firstlight.settings.option import flag_name
from firstlight.settings.options import OPTIONS, Settings

_DEFAULTS = Settings()


def _flag(name: str, value: Any) -> str:
    if isinstance(value, bool):
        return flag_name(name if value else f"no_{name}")
    if variable := OPTIONS[name].secret:
        return f'{flag_name(name)} "${variable}"'  # commands end up in logs
    if isinstance(value, Mapping) or OPTIONS[name].read is values.json_texts:
        value = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    words = [str(item) for item in (value if isinstance(value, tuple) else [value])]
    joint = "=" if words[0].startswith("-") else " "
    return flag_name(name) + joint + shlex.join(words)


def serve_words(settings: Settings) -> list[str]:
    """Each flag comes with its values. Defaults, and flags that have no effect, are left out."""
    model = settings.model
    words = ["firstlight serve", _flag("model", model) if model[:1] == "-" else shlex.quote(model)]
    for name in OPTIONS:
        if name != "model" and (value := getattr(settings, name)) != getattr(_DEFAULTS, name):
            words.append(_flag(name, value))
    return words


def serve_command(settings: Settings) -> str:
    return " ".join(serve_words(settings))


def differences(old: Settings, new: Settings) -> str:
    """Such as "with --quantization int8 and without --dtype"."""
    changed = [name for name in OPTIONS if getattr(old, name) != getattr(new, name)]
    dropped = [name for name in changed if getattr(new, name) == getattr(_DEFAULTS, name)]
    added = " ".join(_flag(name, getattr(new, name)) for name in changed if name not in dropped)
    gone = [*dropped, *(name for name in old.rejected if name not in changed)]
    phrases = [f"with {added}"] * bool(added)
    phrases += [f"without {', '.join(map(flag_name, gone))}"] * bool(gone)
    return " and ".join(phrases)
