"""Tells a model's reasoning from its answer, by the tags of its family."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from firstlight.conversation.parsers.calls import PIECE
from firstlight.conversation.parsers.harmony import Channels
from firstlight.engine.text import undecided_from
from firstlight.inputs.thinking import (
    HARMONY,
    HARMONY_TURN,
    THINK,
    Tags,
    parser_for_template,
    tags_of,
)
from firstlight.startup import Startup


def is_thinking_after(prompt: str, parser: str | None, tags: Tags = THINK) -> bool | None:
    """None if that is up to the model. DeepSeek-R1 reasons whether or not it writes the tag."""
    if parser is None or tags.are_closed_by(prompt):
        return False
    if tags.are_opened_by(prompt) or parser == "deepseek_r1":
        return True
    return False if tags == HARMONY and prompt.endswith(tags.lead) else None


class Start(NamedTuple):
    """Where in a message the output begins."""

    # True within reasoning, False within the answer, and None if the model may do either.
    thinking: bool | None
    # What the prompt has of the answer, or else of a tag that the output may finish.
    answer: str = ""
    half_tag: str = ""
    tags: Tags = THINK
    # Whether the prompt already has what leads up to the answer.
    is_led: bool = False
    # Whether a grammar holds from the first closing tag, so that all after it is answer.
    is_bound: bool = False

    @property
    def due(self) -> Tags:
        """The tags that the output has yet to write."""
        return self.tags._replace(lead="") if self.is_led else self.tags


def start_of(prompt: str, parser: str | None, continued: str = "", template: str = "") -> Start:
    """`continued` is the content of the message that the output goes on from."""
    tags, content = tags_of(parser, template), continued.lstrip()
    answering = Start(False, continued, tags=tags, is_led=True)
    if parser is None or (tags == HARMONY and (continued or prompt.endswith(tags.lead))):
        return answering
    if tags.close in continued:
        return answering._replace(answer=continued.partition(tags.close)[2])
    if not content:
        return Start(is_thinking_after(prompt, parser, tags), tags=tags)
    if content.startswith(tags.open) or tags.are_opened_by(prompt.removesuffix(content)):
        return Start(True, "", content[undecided_from(content, [tags.close]) :], tags)
    return Start(None, content, content, tags) if tags.open.startswith(content) else answering


def unparsed_tags(startup: Startup) -> Tags:
    """The tags of text that is returned unparsed."""
    source = startup.chat_template.source or ""
    return tags_of(startup.plan.settings.reasoning_parser or parser_for_template(source), source)


def thinks_first(prompt: str | Sequence[int], startup: Startup) -> bool | None:
    """For text that is returned unparsed. Its grammar waits only if a parser was named."""
    named, tokenizer = startup.plan.settings.reasoning_parser, startup.tokenizer
    if named in (None, "none"):
        return False
    if not isinstance(prompt, str):
        known = range(startup.plan.graph.vocab_size)
        prompt = tokenizer.decode([int(token) for token in prompt if token in known])
    tags = unparsed_tags(startup)
    opened, closed = prompt.rfind(tags.open), prompt.rfind(tags.close)
    if tags == HARMONY:  # which closes every message with the same tag
        return None if prompt.endswith(HARMONY_TURN) else opened > closed
    # The last tag holds, unless a special token has since begun another message.
    since = prompt[max(opened, closed) :].removeprefix(tags.open).removeprefix(tags.close)
    if opened != closed and not any(
        tokenizer.token_name(token) in since for token in tokenizer.special_ids
    ):
        return opened > closed
    return is_thinking_after(prompt, named, tags)


class Splitter(Protocol):
    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""


def splitter(start: Start) -> Splitter:
    """For one output that begins there."""
    if start.tags == HARMONY:
        return Channels(bool(start.thinking), not (start.thinking or start.is_led))
    own = ReasoningParser(start)
    return _Unwrapped(own, start) if start.tags.wrapper else own


class _Unwrapped:
    """Drops the tags around the answer, which are found as those of reasoning are."""

    def __init__(self, reasoning: Splitter, start: Start) -> None:
        opening, closing = start.tags.wrapper
        is_open = opening in start.answer and closing not in start.answer
        self._reasoning = reasoning
        self._answer = ReasoningParser(
            Start(is_open or None, tags=Tags(opening, closing), is_bound=True)
        )

    def push(self, text: str, last: bool) -> tuple[str, str]:
        reasoning, answer = self._reasoning.push(text, last)
        return reasoning, "".join(self._answer.push(answer, last))


class ReasoningParser:
    """Splits off reasoning between two tags, before the answer. It may be in several blocks."""

    def __init__(self, start: Start) -> None:
        self._thinking, self._tags = bool(start.thinking), start.tags
        self._at_start, self._may_reopen = start.thinking is not False, not start.is_bound
        # Half a tag is the end of the prompt, which is never given out.
        self._held, self._resumed = start.half_tag, len(start.half_tag)
        self._blanks: list[str] = []

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        found = [self._split(text[at : at + PIECE], False) for at in range(0, len(text), PIECE)]
        found += [self._split("", True)] if last else []
        return "".join(own[0] for own in found), "".join(own[1] for own in found)

    def _split(self, text: str, last: bool) -> tuple[str, str]:
        text, self._held, tags = self._held + text, "", self._tags
        if self._at_start:
            opening, whole = text.lstrip(), tags.open + tags.label
            if whole.startswith(opening) and opening != whole and not last:
                self._blanks.append(text.removesuffix(opening))
                self._held = opening
                return "", ""
            if opening.startswith(tags.open):
                text = opening.removeprefix(tags.open).removeprefix(tags.label)
                self._thinking, self._resumed = True, 0
            else:
                text = "".join(self._blanks) + text
            self._at_start, self._blanks = False, []
        resumed, self._resumed = self._resumed, 0
        if not self._thinking:
            return "", text[resumed:]
        reasoning, closed, answer = text.partition(tags.close)
        self._thinking = not closed
        if closed and self._may_reopen:
            self._at_start = True
            more, answer = self._split(answer, last)
            return reasoning[resumed:] + more, answer
        if not closed and not last:
            cut = undecided_from(text, [tags.close])
            reasoning, self._held = text[:cut], text[cut:]
            self._resumed = max(0, resumed - cut)
        return reasoning[resumed:], answer
