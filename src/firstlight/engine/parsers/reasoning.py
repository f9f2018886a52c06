"""Reasoning between <think> and </think>, as Qwen3 and DeepSeek-R1 write it."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.engine.startup import Startup
from firstlight.engine.text import undecided_from
from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN


def parser_for_template(template: str) -> str | None:
    return "qwen3" if THINK_OPEN in template or THINK_CLOSE in template else None


def is_thinking_after(prompt: str, parser: str | None) -> bool | None:
    """None if that is up to the model. DeepSeek-R1 reasons whether or not it writes the tag."""
    ending = prompt[-256:].rstrip()
    if parser is None or ending.endswith(THINK_CLOSE):
        return False
    return True if ending.endswith(THINK_OPEN) or parser == "deepseek_r1" else None


def thinks_first(prompt: str | Sequence[int], startup: Startup) -> bool | None:
    """For text that is returned unparsed. Its grammar waits only if a parser was named."""
    named = startup.plan.settings.reasoning_parser
    if named in (None, "none"):
        return False
    if not isinstance(prompt, str):
        known = range(startup.plan.graph.vocab_size)
        prompt = startup.tokenizer.decode([int(token) for token in prompt[-16:] if token in known])
    return is_thinking_after(prompt, named)


class ReasoningParser:
    def __init__(self, thinking: bool | None) -> None:
        self._thinking = bool(thinking)
        self._at_start = thinking is not False
        self._held = ""

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held = self._held + text, ""
        if self._at_start:
            opening = text.lstrip()
            if opening.startswith(THINK_OPEN):
                self._thinking, text = True, opening[len(THINK_OPEN) :]
            elif THINK_OPEN.startswith(opening) and not last:
                self._held = text
                return "", ""
            self._at_start = False
        if not self._thinking:
            return "", text
        reasoning, closed, answer = text.partition(THINK_CLOSE)
        self._thinking = not closed
        if not closed and not last:
            cut = undecided_from(text, [THINK_CLOSE])
            reasoning, self._held = text[:cut], text[cut:]
        return reasoning, answer
