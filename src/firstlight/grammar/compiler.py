"""Compiled grammars, and the cache of them."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from firstlight.errors import bad_field
from firstlight.grammar.matchers import build, check, on_a_deep_stack
from firstlight.grammar.sources import source_of
from firstlight.grammar.trial import Trials, Tried
from firstlight.inputs import allowance
from firstlight.inputs.notices import warn_once
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.settings import StructuredOutputsParams
from firstlight.settings.constraints import GRAMMAR_CACHE_BYTES

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_ENTRY_BYTES = 2048  # beside its two texts


class Compiled:
    """A matcher at its start. Its copies share one lexer, which grows as they run and which fails
    for them all, so it lives only as long as a request that uses it."""

    def __init__(self, vocabulary: LLTokenizer, tried: Tried) -> None:
        self._vocabulary, self.tried = vocabulary, tried
        self._first: LLMatcher | None = self._build_for_request()

    def _build(self) -> LLMatcher:
        return on_a_deep_stack(lambda: build(self._vocabulary, self.tried.text))

    def _build_for_request(self) -> LLMatcher:
        with allowance.current().working(self.tried.peak, "compiling its grammar"):
            check(matcher := self._build())
        return matcher

    def may_begin(self, token_ids: list[int]) -> bool:
        return self._build_for_request().consume_tokens(token_ids)

    def matcher(self) -> LLMatcher:
        self._first = self._first or self._build()
        return self._first.deep_copy()

    def give_up(self) -> None:
        """Choices that have not begun will get a new lexer."""
        self._first = None


class Grammar(NamedTuple):
    """What a request's output must fit: any one of the options."""

    options: tuple[Compiled, ...]
    # The end of the prompt, if the options go on from it, and its tokens.
    written: str = ""
    written_ids: tuple[int, ...] = ()


class Grammars:
    """Compiles on the caller's time and without the GIL, so that a running engine goes on."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int], compact: bool
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._compact = compact
        self._lock, self._trials = threading.Lock(), Trials()
        self._vocabulary: LLTokenizer | None = None
        self._tried: OrderedDict[tuple[str, str], Tried] = OrderedDict()
        self.cached_bytes = 0
        self._in_use = weakref.WeakValueDictionary[str, Compiled]()

    def compile(
        self,
        params: StructuredOutputsParams,
        or_else: StructuredOutputsParams | None = None,
        written: str = "",
    ) -> Grammar:
        """If `written` is the beginning of a text that fits, the output is the rest of that text.
        Otherwise the output fits by itself."""
        options = tuple(self._compile(own) for own in (params, or_else) if own)
        written = written.lstrip()
        ids = self._indexed().tokenize_bytes(written.encode(errors="replace"))
        if ids and (begun := tuple(own for own in options if own.may_begin(ids))):
            return Grammar(begun, written, tuple(ids))
        return Grammar(options)

    def _compile(self, params: StructuredOutputsParams) -> Compiled:
        source = source_of(params, self._compact)
        tried = self._tried.get(source) or self._trials.run(self._indexed(), *source)
        self._remember(source, tried)
        if tried.unenforced:
            warn_once(
                f"A grammar cannot enforce all of this schema: {tried.unenforced}. "
                "The rest is enforced. Validate the output if you rely on these."
            )
        return self.compiled(tried)

    def compiled(self, tried: Tried) -> Compiled:
        """Its trial may have been on another replica."""
        if not (compiled := self._in_use.get(tried.text)):
            allowance.current().keep(tried.kept, "its grammar")
            compiled = self._in_use[tried.text] = Compiled(self._indexed(), tried)
        return compiled

    def _remember(self, source: tuple[str, str], tried: Tried) -> None:
        with self._lock:
            if source not in self._tried:
                self._tried[source] = tried
                self.cached_bytes += _size(source, tried)
            self._tried.move_to_end(source)
            while self.cached_bytes > GRAMMAR_CACHE_BYTES:
                self.cached_bytes -= _size(*self._tried.popitem(last=False))

    def _indexed(self) -> LLTokenizer:
        with self._lock:
            self._vocabulary = self._vocabulary or self._index_vocabulary()
            return self._vocabulary

    def _index_vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            if not self._eos_ids:
                raise ValueError("no end-of-sequence token")
            text, size = self._tokenizer.as_json(self._vocab_size), self._vocab_size
            return LLTokenizer(text, n_vocab=size, eos_token=sorted(self._eos_ids))
        except ValueError as error:
            expected, fix = "a tokenizer that grammars can use", "Leave the constraint out."
            raise bad_field(
                "structured_outputs", found=str(error)[:200], expected=expected, fix=fix
            ) from None


def _size(source: tuple[str, str], tried: Tried) -> int:
    return _ENTRY_BYTES + sys.getsizeof(source[1]) + sys.getsizeof(tried.text)
