"""Finds the chat templates of a model or an adapter, in the order that transformers looks."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from firstlight.checkpoint import Checkpoint, Config, as_checkpoint, read_text
from firstlight.inputs.chat import ChatTemplate
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.inputs.tokenizer_files import special_tokens


class StoredTemplates(NamedTuple):
    by_name: dict[str, str]  # empty, or with one named default
    notes: list[str]


class Templates(NamedTuple):
    plain: ChatTemplate
    with_tools: ChatTemplate
    eos_token: str | None
    notes: list[str]


def _in_config(config: Config) -> dict[str, str]:
    stored = config.values.get("chat_template") or {}
    if isinstance(stored, list):
        stored = {str(e.get("name")): e.get("template") for e in stored if isinstance(e, dict)}
    named = stored if isinstance(stored, dict) else {"default": stored}
    if named and not ("default" in named and all(isinstance(t, str) for t in named.values())):
        raise config.refuse("chat_template", "a template, or a list with one named default")
    return named


def _sources(checkpoint: Checkpoint) -> Iterator[tuple[str, dict[str, str]]]:
    """Each file that may hold templates. A vision model's processor prefers the legacy file."""
    order = ["chat_template.jinja", "tokenizer_config.json"]
    order.insert(0 if checkpoint.find("*processor_config.json") else 2, "chat_template.json")
    for name in order:
        if name.endswith(".json"):
            yield name, _in_config(checkpoint.json(name, optional=True))
        elif checkpoint.has(name):
            yield name, {"default": checkpoint.text(name)}


def find_templates(source: Checkpoint | Path) -> StoredTemplates:
    checkpoint = as_checkpoint(source)
    sources = [(name, templates) for name, templates in _sources(checkpoint) if templates]
    if not sources:
        return StoredTemplates({}, [])
    (taken, templates), *others = sources
    notes = [
        f"The chat template is that of {taken}. The one in {name} differs, and is unused."
        for name, other in others
        if other["default"].strip() != templates["default"].strip()
    ]
    named = checkpoint.find("additional_chat_templates/*.jinja")
    return StoredTemplates(templates | {Path(n).stem: checkpoint.text(n) for n in named}, notes)


def given_template(value: str) -> StoredTemplates:
    """--chat-template takes a file, or the template itself."""
    is_text = "{" in value and not os.path.exists(value)
    return StoredTemplates({"default": value if is_text else read_text(Path(value))}, [])


def load_templates(
    source: Checkpoint | Path,
    tokenizer: Tokenizer,
    override: str | None,
    defaults: Mapping[str, Any],
) -> Templates:
    """`source` is the tokenizer's or an adapter's, which may name special tokens of its own."""
    by_name, notes = find_templates(source) if override is None else given_template(override)
    tokens = tokenizer.special_tokens | special_tokens(as_checkpoint(source).tokenizer_config())
    plain = with_tools = ChatTemplate(by_name.get("default"), {**tokens, **defaults})
    plain.check()
    if "tool_use" in by_name:
        with_tools = ChatTemplate(by_name["tool_use"], plain.variables)
    return Templates(plain, with_tools, tokens.get("eos_token"), notes)
