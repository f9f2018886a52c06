"""What an assistant's message is made of, as it is written."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class CallDelta:
    """More of the JSON arguments of the message's tool call number `index`.

    Only a call's first delta has its `id` and `name`.
    """

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


Event = Reasoning | Text | CallDelta
