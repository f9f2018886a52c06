"""From what a request asks for to the text of a schema, pattern or grammar."""

from __future__ import annotations

import json
from typing import Any

from firstlight.errors import show, size_text
from firstlight.grammar.limits import invalid
from firstlight.grammar.schemas import subschemas
from firstlight.grammar.values import Schema
from firstlight.settings import StructuredOutputsParams

MAX_GRAMMAR_BYTES = 2**20
# Without a bound, a model that wants to write something else writes blanks for ever.
WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"


def schema_text(schema: Any, *, whitespace: str | None, closed: bool = False) -> str:
    """With llguidance's options in it. No `whitespace` means one space after a comma or colon."""
    try:
        parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        if not isinstance(parsed, dict):
            raise ValueError(show(parsed))
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid(str(error)[:200], "a JSON schema") from None
    for node in subschemas(Schema(parsed)) if closed else ():
        if "properties" in node:
            node.setdefault("additionalProperties", False)
    fixed = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    own = parsed.get("x-guidance")
    options = {"whitespace_pattern": whitespace} if whitespace else fixed
    return json.dumps(
        parsed | {"x-guidance": options | (own if isinstance(own, dict) else {})},
        ensure_ascii=False,
    )


def _structural_tag(text: str) -> str:
    from llguidance import StructTag

    try:
        spec = json.loads(text)
        tags = [
            StructTag(
                trigger=next(t for t in spec["triggers"] if one["begin"].startswith(t)),
                begin=one["begin"],
                grammar=dict(one["schema"]),
                end=one["end"],
            )
            for one in spec["structures"]
        ]
        return StructTag.to_grammar(tags, assume_special=False)
    except (
        AssertionError,
        AttributeError,
        LookupError,
        StopIteration,
        TypeError,
        ValueError,
        RecursionError,
    ):
        raise invalid(show(text), "structures, each of which begins with one of triggers") from None


def _source(params: StructuredOutputsParams, compact: bool) -> tuple[str, str]:
    match params.kind:
        case "json" | "json_object":
            compact = compact or params.disable_any_whitespace
            whitespace = params.whitespace_pattern or (None if compact else WHITESPACE)
            schema = params.json if params.kind == "json" else {"type": "object"}
            closed = params.disable_additional_properties
            return "json", schema_text(schema, whitespace=whitespace, closed=closed)
        case "choice":
            words = (json.dumps(word, ensure_ascii=False) for word in params.choice or ())
            # As one terminal, since the parser's rows would hold an item for each word.
            return "lark", "start: WORD\nWORD: " + " | ".join(words)
        case "structural_tag":
            return "lark", _structural_tag(params.structural_tag or "")
    return params.kind, getattr(params, params.kind)


def source_of(params: StructuredOutputsParams, compact: bool) -> tuple[str, str]:
    """One of llguidance's formats, and the text in it."""
    form, text = _source(params, compact)
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise invalid("a lone surrogate", "Unicode text") from None
    if size > MAX_GRAMMAR_BYTES:
        raise invalid(size_text(size), f"at most {size_text(MAX_GRAMMAR_BYTES)}")
    return form, text
