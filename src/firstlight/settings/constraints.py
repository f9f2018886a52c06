"""What a request may ask for beyond sampling, in vLLM's classes: a grammar, and an adapter."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from firstlight.errors import bad_field, show

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")

GRAMMAR_CACHE_BYTES = 16 * 2**20
# A running choice's matcher, as measured with 512 tools, and what a token of dense JSON adds to it.
MATCHER_BYTES, MATCHER_TOKEN_BYTES = 2**18, 512


def grammar_bytes(vocab_size: int) -> int:
    """What stays once a grammar has been used: the cache, the process that tries new grammars, and
    an index of the vocabulary in each process. Compiling is paid for by the request."""
    return GRAMMAR_CACHE_BYTES + 32 * 2**20 + 1536 * vocab_size


@dataclass
class StructuredOutputsParams:
    """Exactly one of the first six. `json` is a schema: a dict, its text, or a pydantic model."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    # Which library vLLM would use, and whether it would try another.
    backend: str | None = None
    disable_fallback: bool = False

    def __post_init__(self) -> None:
        if hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        self.json_object = self.json_object or None
        if len(given := [kind for kind in KINDS if getattr(self, kind) is not None]) != 1:
            found, expected = " and ".join(given) or "none", f"exactly one of {', '.join(KINDS)}"
            raise bad_field("structured_outputs", found=found, expected=expected)
        value = getattr(self, self.kind)
        is_words = isinstance(value, list | tuple) and all(isinstance(w, str) for w in value)
        valid, expected = {
            "json": (isinstance(value, dict | str), "a JSON schema"),
            "choice": (is_words and len(value) > 0, "one or more strings"),
            "json_object": (value is True, "true"),
        }.get(self.kind, (isinstance(value, str), "a string"))
        if not valid:
            raise bad_field(f"structured_outputs.{self.kind}", found=show(value), expected=expected)

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)


GuidedDecodingParams = StructuredOutputsParams


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by its files, so a name or an id that is reused does no harm."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    base_model_name: str | None = None

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def path(self) -> str:
        return os.fspath(self.lora_path)
