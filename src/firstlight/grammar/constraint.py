"""One choice's progress through its grammar."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, NamedTuple

from firstlight.grammar.compiler import Compiled, Grammar
from firstlight.grammar.matchers import check
from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN
from firstlight.inputs.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


class _Option(NamedTuple):
    compiled: Compiled
    matcher: LLMatcher


class Constraint:
    """Masks each sample to what the grammar allows. While the model reasons, it may write anything.

    `thinking` is True if the prompt has opened the reasoning, None if the model may, else False.
    """

    def __init__(self, grammar: Grammar, tokenizer: Tokenizer, thinking: bool | None) -> None:
        self._grammar, self._tokenizer = grammar, tokenizer
        self._live: list[_Option] = []
        self.is_thinking = thinking is True
        self._opener = tokenizer.token_id(THINK_OPEN) if thinking is None else None
        self._tail = b""

    @property
    def _options(self) -> list[_Option]:
        """Those that the output still fits. They are made at first use, not while it waits."""
        if not self._live:
            for compiled in self._grammar.options:
                matcher = compiled.matcher()
                matcher.consume_tokens(list(self._grammar.written_ids))
                self._live.append(_Option(compiled, matcher))
        return self._live

    def fork(self) -> Constraint:
        other = copy.copy(self)
        other._live = [own._replace(matcher=own.matcher.deep_copy()) for own in self._options]
        return other

    def mask(self, vocab_size: int, endings: list[int]) -> bytes:
        """One bit for each token. It leaves out the `endings` unless nothing else is allowed."""
        size = -(-vocab_size // 32) * 4
        if self.is_thinking:
            mask = bytearray(b"\xff" * size)
        else:
            first, *others = map(_mask, self._options)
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
        if self.is_thinking:
            self._tail = self._tail[-len(THINK_CLOSE) :] + self._tokenizer.token_bytes(token)
            self.is_thinking = THINK_CLOSE.encode() not in self._tail
        elif token == opener:
            self.is_thinking = True
        else:
            # If none takes it, they stay, so that the next mask reports why.
            fitting = [own for own in self._options if own.matcher.consume_token(token)]
            self._live = fitting or self._live


def _mask(option: _Option) -> bytes:
    mask = option.matcher.compute_bitmask()
    if option.matcher.is_error():
        option.compiled.give_up()
    check(option.matcher)
    return mask
