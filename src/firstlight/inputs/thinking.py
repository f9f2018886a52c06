"""The tags in which each family of models writes its reasoning."""

from __future__ import annotations

import re
from typing import NamedTuple


class Tags(NamedTuple):
    """What opens reasoning and what closes it."""

    open: str
    close: str
    label: str = ""  # may follow `open`, and is no part of the reasoning
    lead: str = ""  # must come between `close` and the answer
    wrapper: tuple[str, ...] = ()  # two tags that may surround the answer

    @property
    def markers(self) -> list[str]:
        """Those parts of them that may be special tokens."""
        text = "".join((self.open, self.close, self.lead, *self.wrapper))
        return re.findall(r"<[^<>]+>|\[[^][]+\]", text)

    def are_opened_by(self, prompt: str) -> bool:
        return prompt[-256:].rstrip().endswith((self.open, self.open + self.label.rstrip()))

    def are_closed_by(self, prompt: str) -> bool:
        return prompt[-256:].rstrip().endswith(self.close)


THINK = Tags("<think>", "</think>")
HARMONY_TURN = "<|start|>assistant"
HARMONY = Tags(
    "<|channel|>analysis<|message|>", "<|end|>", lead=f"{HARMONY_TURN}<|channel|>final<|message|>"
)
# A parser's name, what gives it away in a chat template, and its tags. Most particular first.
_STYLES = [
    ("openai_gptoss", "<|channel|>final", HARMONY),
    ("gemma4", "<|channel>", Tags("<|channel>", "<channel|>", label="thought\n")),
    ("mistral", "[THINK]", Tags("[THINK]", "[/THINK]")),
    ("granite", "<response></response>", THINK._replace(wrapper=("<response>", "</response>"))),
    ("granite", "my thought process:", Tags("Here is my thought process:", "Here is my response:")),
    ("qwen3", THINK.open, THINK),
    ("qwen3", THINK.close, THINK),
]


def parser_for_template(template: str) -> str | None:
    return next((name for name, sign, _ in _STYLES if sign in template), None)


def tags_of(parser: str | None, template: str = "") -> Tags:
    """The template decides where a name has two sets of tags."""
    named = [(sign, tags) for name, sign, tags in _STYLES if name == parser] or [("", THINK)]
    return next((tags for sign, tags in named if sign in template), named[0][1])
