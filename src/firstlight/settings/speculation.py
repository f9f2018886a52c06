"""vLLM's `speculative_config`, for its one method that needs no second model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from firstlight.settings import values

_MOST = 64
_FIELDS = {
    "num_speculative_tokens": "tokens",
    "prompt_lookup_min": "shortest",
    "prompt_lookup_max": "longest",
    "disable_by_batch_size": "sequences",
}


class Lookup(NamedTuple):
    tokens: int = 11  # the most in a draft
    shortest: int = 2  # of the matches that are looked for
    longest: int = 16
    sequences: int = 2**31 - 1  # a step of more has no drafts

    @classmethod
    def of(cls, config: Mapping[str, Any] | None) -> Lookup:
        given = {own: config[key] for key, own in _FIELDS.items() if config and key in config}
        given.setdefault("shortest", min(cls().shortest, given.get("longest", _MOST)))
        given.setdefault("longest", max(cls().longest, given["shortest"]))
        return cls(**given)


def field_reader(key: str) -> values.Reader:
    return values.integer(1, Lookup().sequences if key == "disable_by_batch_size" else _MOST)


def read_config(value: Any) -> dict[str, Any]:
    config = {key: own for key, own in values.json_object(value).items() if own is not None}
    names = [config[key] for key in ("method", "model") if key in config]
    if not names or any(name not in ("ngram", "[ngram]") for name in names):
        raise ValueError('the method "ngram", as Firstlight runs no draft model')
    if not config.keys() <= {"method", "model", *_FIELDS}:
        raise ValueError(f"an object with only method, {', '.join(_FIELDS)}")
    for key in config.keys() & _FIELDS.keys():
        try:
            config[key] = field_reader(key)(config[key])
        except ValueError as error:
            raise ValueError(f"{error} as {key}") from None
    if (lookup := Lookup.of(config)).shortest > lookup.longest:
        raise ValueError("a prompt_lookup_min no greater than prompt_lookup_max")
    return config
