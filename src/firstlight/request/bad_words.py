"""`bad_words`: keeps an output from completing any of some sequences of tokens."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from firstlight.inputs.tokenizer import Tokenizer


class BadWords:
    """A word is barred as it is tokenized with a space before it, and without."""

    def __init__(self, words: Iterable[str], tokenizer: Tokenizer, vocab_size: int) -> None:
        self._endings: dict[tuple[int, ...], set[int]] = {}
        for word in dict.fromkeys(words):
            bare = word.lstrip()
            for text in (bare, f" {bare}") if bare else (word,):
                tokens = tokenizer.encode(text, add_special_tokens=False)
                if tokens and tokens[-1] < vocab_size:
                    self._endings.setdefault(tuple(tokens[:-1]), set()).add(tokens[-1])
        self._lengths = sorted({len(start) for start in self._endings})
        # How many of the latest tokens it looks at.
        self.reach = max(self._lengths, default=0)

    def ever_banned(self) -> set[int]:
        return set().union(*self._endings.values())

    def banned_after(self, output: Sequence[int]) -> list[int]:
        starts = (tuple(output[len(output) - n :]) for n in self._lengths if n <= len(output))
        return [token for start in starts for token in self._endings.get(start, ())]
