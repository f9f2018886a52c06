"""What a model's authors recommend: its end-of-sequence tokens and sampling defaults."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from firstlight.checkpoint import Config, read_json
from firstlight.errors import FirstlightError, RequestError
from firstlight.settings import SamplingParams

# The fields that vLLM takes from generation_config.json, and their names in a request.
_DEFAULTS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


@dataclass(frozen=True)
class Generation:
    eos_token_ids: frozenset[int]
    defaults: dict[str, Any]


def _eos_ids(config: Config) -> list[int]:
    value = config.values.get("eos_token_id")
    ids = [] if value is None else value if isinstance(value, list) else [value]
    if not all(type(token) is int for token in ids):
        raise config.refuse("eos_token_id", "a token id, or a list of them")
    return ids


def read_generation(folder: Path, model_config: Config, take_defaults: bool) -> Generation:
    config = read_json(folder / "generation_config.json", optional=True)
    defaults = {}
    for key, name in _DEFAULTS.items():
        if take_defaults and key in config:
            defaults[name] = config.values[key]
            try:
                SamplingParams(**{name: defaults[name]})
            except RequestError as error:
                fix = "Correct the field, or start with --generation-config vllm."
                [problem] = config.refuse(key, error.problems[0].expected, fix).problems
                changes = {"generation_config": "vllm"}
                raise FirstlightError(replace(problem, changes=changes)) from None
    holders = (config, model_config, model_config.section("text_config"))
    return Generation(frozenset(next(filter(None, map(_eos_ids, holders)), ())), defaults)
