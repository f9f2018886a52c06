"""Reasoning between <think> and </think>, as Qwen3 and DeepSeek-R1 write it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from firstlight.engine.text import undecided_from
from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN
from firstlight.startup import Startup


def parser_for_template(template: str) -> str | None:
    return "qwen3" if THINK_OPEN in template or THINK_CLOSE in template else None


def is_thinking_after(prompt: str, parser: str | None) -> bool | None:
    """None if that is up to the model. DeepSeek-R1 reasons whether or not it writes the tag."""
    ending = prompt[-256:].rstrip()
    if parser is None or ending.endswith(THINK_CLOSE):
        return False
    return True if ending.endswith(THINK_OPEN) or parser == "deepseek_r1" else None


class Start(NamedTuple):
    """Where in a message the output begins."""

    # True within reasoning, False within the answer, and None if the model may do either.
    thinking: bool | None
    # What the prompt has of the answer, or else of a tag that the output may finish.
    answer: str = ""
    half_tag: str = ""


def start_of(prompt: str, parser: str | None, continued: str = "") -> Start:
    """`continued` is the content of the message that the output goes on from."""
    if parser is None:
        return Start(False, continued)
    if THINK_CLOSE in continued:
        return Start(False, continued.partition(THINK_CLOSE)[2])
    if not (content := continued.lstrip()):
        return Start(is_thinking_after(prompt, parser))
    if content.startswith(THINK_OPEN) or prompt.removesuffix(content).rstrip().endswith(THINK_OPEN):
        return Start(True, half_tag=content[undecided_from(content, [THINK_CLOSE]) :])
    return (
        Start(None, content, content) if THINK_OPEN.startswith(content) else Start(False, continued)
    )


def thinks_first(prompt: str | Sequence[int], startup: Startup) -> bool | None:
    """For text that is returned unparsed. Its grammar waits only if a parser was named."""
    named, tokenizer = startup.plan.settings.reasoning_parser, startup.tokenizer
    if named in (None, "none"):
        return False
    if not isinstance(prompt, str):
        known = range(startup.plan.graph.vocab_size)
        prompt = tokenizer.decode([int(token) for token in prompt if token in known])
    # The last tag holds, unless a special token has since begun another message.
    opened, closed = prompt.rfind(THINK_OPEN), prompt.rfind(THINK_CLOSE)
    since = prompt[max(opened, closed) :].partition(">")[2]
    if opened != closed and not any(
        tokenizer.token_name(token) in since for token in tokenizer.special_ids
    ):
        return opened > closed
    return is_thinking_after(prompt, named)


class ReasoningParser:
    def __init__(self, thinking: bool | None, half_tag: str = "") -> None:
        """`half_tag` is the end of the prompt, which is never given out."""
        self._thinking = bool(thinking)
        self._at_start = thinking is not False
        self._held, self._resumed = half_tag, len(half_tag)
        self._blanks: list[str] = []

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        text, self._held = self._held + text, ""
        if self._at_start:
            opening = text.lstrip()
            if opening.startswith(THINK_OPEN):
                self._thinking, self._resumed, text = True, 0, opening[len(THINK_OPEN) :]
            elif THINK_OPEN.startswith(opening) and not last:
                self._blanks.append(text.removesuffix(opening))
                self._held = opening
                return "", ""
            else:
                text = "".join(self._blanks) + text
            self._at_start = False
        resumed, self._resumed = self._resumed, 0
        if not self._thinking:
            return "", text[resumed:]
        reasoning, closed, answer = text.partition(THINK_CLOSE)
        self._thinking = not closed
        if not closed and not last:
            cut = undecided_from(text, [THINK_CLOSE])
            reasoning, self._held = text[:cut], text[cut:]
            self._resumed = max(0, resumed - cut)
        return reasoning[resumed:], answer
