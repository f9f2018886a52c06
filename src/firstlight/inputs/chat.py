"""Renders a conversation with the model's Jinja template, in a sandbox."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from firstlight.checkpoint import Config, read_json, read_text
from firstlight.errors import FirstlightError, RequestError, bad_field, refusal, show
from firstlight.inputs.content import content_parts, content_text

Message = Mapping[str, Any]

_CONTINUE_HERE = "\ue000continue\ue000"


def _in_config(config: Config, name: str) -> str | None:
    stored = config.values.get("chat_template")
    if isinstance(stored, list):
        named = {str(e.get("name")): e.get("template") for e in stored if isinstance(e, dict)}
        stored = named.get(name, named.get("default", stored))
    if stored is not None and not isinstance(stored, str):
        raise config.refuse("chat_template", "a template, or a list with one named default")
    return stored


def find_template(
    folder: Path, tokenizer_config: Config, override: str | None, name: str = "default"
) -> str | None:
    """Some models have a second template, named tool_use."""
    if override is not None:
        is_text = "{" in override and not os.path.exists(override)
        return override if is_text else read_text(Path(override))
    for file in (f"additional_chat_templates/{name}.jinja", "chat_template.jinja"):
        if (folder / file).exists():
            return read_text(folder / file)
    older = read_json(folder / "chat_template.json", optional=True)
    return _in_config(tokenizer_config, name) or _in_config(older, name)


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    """Clients send arguments as JSON text, and templates want the object."""
    try:
        functions = [call["function"] for call in calls]
        given = (function.get("arguments") or {} for function in functions)
        arguments = [json.loads(own) if isinstance(own, str) else own for own in given]
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        expected, fix = "calls whose function has JSON arguments", "Send them back as they came."
        raise bad_field(where, found=show(calls), expected=expected, fix=fix) from None
    every = zip(calls, functions, arguments, strict=True)
    return [{**call, "function": {**function, "arguments": own}} for call, function, own in every]


def _normalise(
    messages: Sequence[Message], knows_developer: bool, needs_parts: bool
) -> list[dict[str, Any]]:
    fix = 'Send a list such as [{"role": "user", "content": "Hello"}].'
    if not isinstance(messages, list | tuple) or not messages:
        raise bad_field("messages", found=show(messages), expected="one or more messages", fix=fix)
    plain = []
    for i, message in enumerate(messages):
        where = f"messages[{i}]"
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise bad_field(where, found=show(message), expected="an object with a role", fix=fix)
        if message.get("content") is None and message["role"] != "assistant":
            raise bad_field(where, found=show(message), expected="a message with content", fix=fix)
        present = {key: value for key, value in message.items() if value is not None}
        parts = content_parts(message.get("content"), f"{where}.content")
        is_plain = not needs_parts and all("text" in part for part in parts)
        present["content"] = content_text(parts) if is_plain else parts
        if calls := present.pop("tool_calls", None):
            present["tool_calls"] = _tool_calls(calls, f"{where}.tool_calls")
        if reasoning := present.get("reasoning") or present.get("reasoning_content"):
            present["reasoning"] = present["reasoning_content"] = reasoning
        if present["role"] == "developer" and not knows_developer:
            present["role"] = "system"
        plain.append(present)
    return plain


def _bad_template(what: str, found: str) -> FirstlightError:
    fix = "Correct it, or give another with --chat-template."
    return refusal(
        "bad-chat-template", what, found=found, expected="a Jinja chat template", fix=fix
    )


class ChatTemplate:
    def __init__(self, source: str | None, variables: Mapping[str, Any]) -> None:
        """`variables` are the special tokens, and any other defaults."""
        self.source, self.variables = source, variables
        self._template = None
        if source is not None:
            from firstlight.inputs.sandbox import Sandboxed

            try:
                self._template = Sandboxed(source)
            except Exception as error:  # Jinja's own errors, or Python's on the code that it made
                found = f"{str(error)[:200]} (line {getattr(error, 'lineno', 1)})"
                raise _bad_template("The chat template does not compile", found) from None

    @property
    def exists(self) -> bool:
        return self._template is not None

    @cached_property
    def _needs_parts(self) -> bool:
        """Some vision models' templates look for parts within a string, and so drop its text."""

        def shows(content: Any) -> bool:
            try:
                return _CONTINUE_HERE in self._render(
                    [{"role": "user", "content": content}], True, {}
                )
            except Exception:
                return False

        return not shows(_CONTINUE_HERE) and shows(content_parts(_CONTINUE_HERE))

    def _render(
        self, messages: Any, add_generation_prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        assert self._template
        context = {"tools": None, "documents": None, **self.variables, **variables}
        context |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return self._template.render(context)

    def check(self) -> None:
        """Refuses a template that can render no simple conversation."""
        question = {"role": "user", "content": "Hello"}
        failures = []
        for messages in ([question], [{"role": "system", "content": "Be brief."}, question]):
            try:
                if not self.exists or self.render(messages):
                    return
                failures.append("no text")
            except RequestError as error:
                failures.append(error.problems[0].found)
        raise _bad_template("The chat template does not render", failures[0])

    def render(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if self._template is None:
            raise bad_field(
                "messages",
                found="a model with no chat template",
                expected="a chat model",
                fix="Send a plain prompt, or start with --chat-template.",
            )
        if add_generation_prompt and continue_final_message:
            raise bad_field(
                "continue_final_message",
                found="both it and add_generation_prompt",
                expected="only one of them",
                fix="Set add_generation_prompt to false.",
            )
        plain = _normalise(messages, "developer" in (self.source or ""), self._needs_parts)
        if continue_final_message:
            is_text = isinstance(plain[-1]["content"], str)
            plain[-1]["content"] += _CONTINUE_HERE if is_text else content_parts(_CONTINUE_HERE)
        try:
            text = self._render(plain, add_generation_prompt, variables or {})
            return text[: text.rindex(_CONTINUE_HERE)] if continue_final_message else text
        except Exception as error:  # a template is a program, and can fail in any way
            raise bad_field(
                "messages",
                found=f"a conversation that the template rejects with {show(str(error), 300)}",
                expected="one that the model's template accepts",
                fix="Check the roles and their order.",
            ) from None
