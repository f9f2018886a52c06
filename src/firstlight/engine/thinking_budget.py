"""`thinking_token_budget`: closes a model's reasoning once it has had so many tokens."""

from __future__ import annotations

from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN
from firstlight.inputs.tokenizer import Tokenizer

_OPEN, _CLOSE = THINK_OPEN.encode(), THINK_CLOSE.encode()


class ThinkingBudget:
    """Follows one output. Reasoning is opened by the prompt, or by the output's first words."""

    def __init__(self, tokens: int, tokenizer: Tokenizer, is_open: bool) -> None:
        self._left, self._tokenizer, self._is_open = tokens, tokenizer, is_open
        self._closing = tokenizer.encode(THINK_CLOSE, add_special_tokens=False)
        self._text = b""
        self.is_over = False

    @property
    def forced(self) -> int | None:
        """The token that must come next, if one must."""
        is_spent = self._is_open and self._left <= 0 and not self.is_over
        return self._closing[-self._left] if is_spent else None

    def advance(self, token: int) -> None:
        piece = self._tokenizer.token_bytes(token)
        if self._is_open:
            self._left -= 1
            self._text = self._text[-len(_CLOSE) :] + piece
            self.is_over = _CLOSE in self._text or -self._left == len(self._closing)
        else:
            self._text = (self._text + piece).lstrip()
            self._is_open = self._text.startswith(_OPEN)
            self.is_over = not (self._is_open or _OPEN.startswith(self._text))
