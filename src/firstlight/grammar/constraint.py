"""One choice's progress through its grammar."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from firstlight.grammar.compiler import Compiled, Grammar
from firstlight.grammar.matchers import check
from firstlight.inputs.thinking import THINK, Tags
from firstlight.inputs.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _Option(NamedTuple):
    compiled: Compiled
    matcher: LLMatcher
    lead: Sequence[int]  # tokens that must come before it


class Constraint:
    """Masks each sample to what the grammar allows. While the model reasons, it may write anything.

    `thinking` is True if the prompt has opened the reasoning, None if the model may, else False.
    Where the `tags` have a lead, there is no answer without it, so the tags themselves are forced.
    """

    def __init__(
        self, grammar: Grammar, tokenizer: Tokenizer, thinking: bool | None, tags: Tags = THINK
    ) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self._live: list[_Option] = []
        self.is_thinking = thinking is True
        self._close, self._lead, self._tail = tags.close.encode(), tags.lead, b""
        self._opener = tokenizer.token_id(tags.open) if thinking is None else None
        self._opening: Sequence[int] = (
            self._encode(tags.open) if thinking is None and tags.lead else ()
        )

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False) if text else []

    @property
    def _options(self) -> list[_Option]:
        """Those that the output still fits. They are made at first use, not while it waits."""
        if not self._live:
            for compiled in self._grammar.options:
                matcher = compiled.matcher()
                matcher.consume_tokens(list(self._grammar.written_ids))
                # Only the first is an answer. Another is a call, whose header is in its grammar.
                lead = self._encode("" if self._live else self._lead)
                self._live.append(_Option(compiled, matcher, lead))
        return self._live

    def fork(self) -> Constraint:
        other = copy.copy(self)
        other._live = [own._replace(matcher=own.matcher.deep_copy()) for own in self._options]
        return other

    def mask(self, vocab_size: int, endings: list[int]) -> bytes:
        """One bit for each token. It leaves out the `endings` unless nothing else is allowed."""
        size = -(-vocab_size // 32) * 4
        if self._opening:
            return _only(self._opening[0], size)
        if self.is_thinking:
            mask = bytearray(b"\xff" * size)
        else:
            first, *others = (_mask(own, size) for own in self._options)
            for other in others:
                either = int.from_bytes(first, "little") | int.from_bytes(other, "little")
                first = either.to_bytes(size, "little")
            mask = bytearray(first)
        if self._opener is not None:
            mask[self._opener >> 3] |= 1 << (self._opener & 7)
        shorter = mask.copy()
        for token in endings:
            shorter[token >> 3] &= ~(1 << (token & 7))
        return bytes(shorter if shorter.count(0) < len(shorter) else mask)

    def advance(self, token: int) -> None:
        opener, self._opener = self._opener, None
        if self._opening:
            self._opening = self._opening[1:]
            self.is_thinking = not self._opening
        elif self.is_thinking:
            self._tail = self._tail[-len(self._close) :] + self._tokenizer.token_bytes(token)
            self.is_thinking = self._close not in self._tail
        elif token == opener:
            self.is_thinking = True
        else:
            # If none takes it, they stay, so that the next mask reports why.
            fitting = [
                own._replace(lead=own.lead[1:]) for own in self._options if _takes(own, token)
            ]
            self._live = fitting or self._live


def _takes(option: _Option, token: int) -> bool:
    return token == option.lead[0] if option.lead else option.matcher.consume_token(token)


def _only(token: int, size: int) -> bytes:
    return (1 << token).to_bytes(size, "little")


def _mask(option: _Option, size: int) -> bytes:
    if option.lead:
        return _only(option.lead[0], size)
    mask = option.matcher.compute_bitmask()
    if option.matcher.is_error():
        option.compiled.give_up()
    check(option.matcher)
    return mask
