"""Structured output: compiles what was asked for, and masks each draw to it, with llguidance."""

from __future__ import annotations

import copy
import json
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from firstlight.errors import FirstlightError, Problem, RequestError, bad_field, show, size_text
from firstlight.inputs.chat import THINK_CLOSE, THINK_OPEN
from firstlight.inputs.tokenizer import Tokenizer
from firstlight.settings import StructuredOutputsParams

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

MAX_GRAMMAR_BYTES = 2**18
MAX_DEFINITIONS = 2000
# Masks are made within a step, and a pattern can cost them the square of its length.
MAX_PATTERN_CHARACTERS = 2**13
# llguidance recurses along a chain of definitions, and overflows an ordinary stack.
_STACK_BYTES = 2**29
# Without a bound, a model that wants to write something else writes blanks for ever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,40}"
_REMEMBERED = 32
_COMPILERS = threading.Semaphore(2)
_STACK_LOCK = threading.Lock()


def _invalid(
    found: str, expected: str = "a schema or grammar that can be enforced"
) -> RequestError:
    fix = "Correct or simplify it."
    return RequestError(
        Problem("bad-grammar", "The output cannot be constrained", found, expected, fix),
        "structured_outputs",
    )


def schema_text(schema: Any, *, whitespace: str | None, closed: bool = False) -> str:
    """With llguidance's options in it. No `whitespace` means one space after a comma or colon."""
    try:
        parsed = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
        if not isinstance(parsed, dict):
            raise ValueError(show(parsed))
    except (TypeError, ValueError, RecursionError) as error:
        raise _invalid(str(error)[:200], "a JSON schema") from None
    if closed:
        _close_objects(parsed)
    fixed = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    own = parsed.get("x-guidance")
    options = {"whitespace_pattern": whitespace} if whitespace else fixed
    return json.dumps(
        parsed | {"x-guidance": options | (own if isinstance(own, dict) else {})},
        ensure_ascii=False,
    )


def _close_objects(schema: dict[str, Any]) -> None:
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            if "properties" in node:
                node.setdefault("additionalProperties", False)
            for key, value in node.items():
                # The keys of these are names, which may well be "properties".
                by_name = key in ("properties", "patternProperties", "$defs", "definitions")
                if key not in ("const", "enum", "default", "examples"):
                    pending.append(
                        list(value.values()) if by_name and isinstance(value, dict) else value
                    )


def _structural_tag(text: str) -> str:
    from llguidance import StructTag

    try:
        spec = json.loads(text)
        tags = [
            StructTag(
                trigger=next(t for t in spec["triggers"] if one["begin"].startswith(t)),
                begin=one["begin"],
                grammar=dict(one["schema"]),
                end=one["end"],
            )
            for one in spec["structures"]
        ]
        return StructTag.to_grammar(tags, assume_special=False)
    except (
        AssertionError,
        AttributeError,
        LookupError,
        StopIteration,
        TypeError,
        ValueError,
        RecursionError,
    ):
        raise _invalid(
            show(text), "structures, each of which begins with one of triggers"
        ) from None


def _source(params: StructuredOutputsParams, compact: bool) -> tuple[str, str]:
    """One of llguidance's formats, and the text in it."""
    match params.kind:
        case "json" | "json_object":
            compact = compact or params.disable_any_whitespace
            whitespace = params.whitespace_pattern or (None if compact else _WHITESPACE)
            schema = params.json if params.kind == "json" else {"type": "object"}
            closed = params.disable_additional_properties
            return "json", schema_text(schema, whitespace=whitespace, closed=closed)
        case "choice":
            words = (json.dumps(word, ensure_ascii=False) for word in params.choice or ())
            return "lark", "start: " + " | ".join(words)
        case "structural_tag":
            return "lark", _structural_tag(params.structural_tag or "")
    return params.kind, getattr(params, params.kind)


def _check_size(form: str, text: str) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise _invalid("a lone surrogate", "Unicode text") from None
    if size > MAX_GRAMMAR_BYTES:
        raise _invalid(size_text(size), f"at most {size_text(MAX_GRAMMAR_BYTES)}")
    patterns = [text] if form == "regex" else re.findall(r'"pattern": "((?:[^"\\]|\\.)*)"', text)
    if (longest := max(map(len, patterns), default=0)) > MAX_PATTERN_CHARACTERS:
        raise _invalid(
            f"a pattern of {longest:,} characters", f"at most {MAX_PATTERN_CHARACTERS:,}"
        )
    count = len(re.findall(r'"\$ref"|(?m:^[ \t]*[\w?!-]+[^\n:"]{0,80}:)', text))
    if count > MAX_DEFINITIONS:
        raise _invalid(f"{count:,} rules and references", f"at most {MAX_DEFINITIONS:,}")


def _on_a_deep_stack(work: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with _COMPILERS:
        with _STACK_LOCK:
            usual = threading.stack_size(_STACK_BYTES)
            try:
                threading.Thread(target=run, name="grammar", daemon=True).start()
            finally:
                threading.stack_size(usual)
        return result.result()


class Grammars:
    """Compiles on the caller's time and without the GIL, so that a running engine goes on."""

    def __init__(
        self, tokenizer: Tokenizer, vocab_size: int, eos_ids: frozenset[int], compact: bool
    ) -> None:
        self._tokenizer, self._vocab_size, self._eos_ids = tokenizer, vocab_size, eos_ids
        self._compact = compact
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None
        self._compiled: OrderedDict[tuple[str, str], LLMatcher] = OrderedDict()

    def compile(self, params: StructuredOutputsParams) -> LLMatcher:
        """The matcher is shared, and must be copied before it is advanced."""
        source = _source(params, self._compact)
        _check_size(*source)
        with self._lock:
            if source in self._compiled:
                self._compiled.move_to_end(source)
                return self._compiled[source]
            vocabulary = self._vocabulary = self._vocabulary or self._index_vocabulary()
        matcher = _on_a_deep_stack(lambda: _build(vocabulary, *source))
        with self._lock:
            self._compiled[source] = matcher
            if len(self._compiled) > _REMEMBERED:
                self._compiled.popitem(last=False)
        return matcher

    def _index_vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer

        try:
            if not self._eos_ids:
                raise ValueError("no end-of-sequence token")
            text, size = self._tokenizer.as_json(), self._vocab_size
            return LLTokenizer(text, n_vocab=size, eos_token=sorted(self._eos_ids))
        except ValueError as error:
            expected, fix = "a tokenizer that grammars can use", "Leave the constraint out."
            raise bad_field(
                "structured_outputs", found=str(error)[:200], expected=expected, fix=fix
            ) from None


def _build(vocabulary: LLTokenizer, form: Any, text: str) -> LLMatcher:
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    try:
        grammar = grammar_from(form, text)
    except (ValueError, RecursionError) as error:
        raise _invalid(str(error)[:300]) from None
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()  # the first is the dearest, and some faults show only here
    if matcher.is_error():
        raise _invalid(matcher.get_error().strip().partition("\n")[0][:300])
    return matcher


class Constraint:
    """One choice's progress through a grammar. While the model reasons, it may write anything.

    `thinking` is True if the prompt has opened the reasoning, None if the model may, else False.
    """

    def __init__(self, compiled: LLMatcher, tokenizer: Tokenizer, thinking: bool | None) -> None:
        self._compiled, self._tokenizer = compiled, tokenizer
        self._own: LLMatcher | None = None
        self.is_thinking = thinking is True
        self._opener = tokenizer.token_id(THINK_OPEN) if thinking is None else None
        self._tail = b""

    @property
    def _matcher(self) -> LLMatcher:
        """Copied at its first use, so that a waiting request holds none."""
        self._own = self._own or self._compiled.deep_copy()
        return self._own

    def fork(self) -> Constraint:
        other = copy.copy(self)
        other._own = self._matcher.deep_copy()
        return other

    def mask(self, vocab_size: int, endings: list[int]) -> bytes:
        """One bit for each token. It leaves out the `endings` unless nothing else is allowed."""
        if self.is_thinking:
            mask = bytearray(b"\xff" * (-(-vocab_size // 32) * 4))
        else:
            mask = bytearray(self._matcher.compute_bitmask())
            self._check()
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
            self._matcher.consume_token(token)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise FirstlightError(
                *_invalid(self._matcher.get_error().partition("\n")[0][:300]).problems
            )
