"""`thinking_token_budget`: closes a model's reasoning once it has had so many tokens."""

from __future__ import annotations

from firstlight.inputs.thinking import Tags
from firstlight.inputs.tokenizer import Tokenizer


class ThinkingBudget:
    """Follows one output. Reasoning is opened by the prompt, or by the output's first words."""

    def __init__(self, tokens: int, tokenizer: Tokenizer, is_open: bool, tags: Tags) -> None:
        self._left, self._tokenizer, self._is_open = tokens, tokenizer, is_open
        self._open, self._close = tags.open.encode(), tags.close.encode()
        self._closing = tokenizer.encode(tags.close, add_special_tokens=False)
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
            self._text = self._text[-len(self._close) :] + piece
            self.is_over = self._close in self._text or -self._left == len(self._closing)
        else:
            self._text = (self._text + piece).lstrip()
            self._is_open = self._text.startswith(self._open)
            self.is_over = not (self._is_open or self._open.startswith(self._text))
