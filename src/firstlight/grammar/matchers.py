"""From the text of a grammar to llguidance's matcher for it."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from firstlight.grammar import limits
from firstlight.grammar.schemas import Rewriter

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")

_STACK_LOCK = threading.Lock()
_EMBEDDED = re.compile(
    rf"{limits.LARK_STRING}|{limits.LARK_COMMENT}|{limits.LARK_PATTERN}|(%json\s*)(?=\{{)"
)


def translate(form: str, text: str, unenforced: list[str]) -> str:
    """Into llguidance's own form, with each schema rewritten. It adds to `unenforced`."""
    from llguidance import grammar_from
    from llguidance.gbnf_to_lark import any_to_lark

    def rewritten(schema: dict[str, Any]) -> str:
        unenforced.extend(Rewriter(schema).unenforced)
        return json.dumps(schema, ensure_ascii=False)

    if form == "regex":
        limits.check_pattern(text)
        return grammar_from("regex", text)
    if form == "json":
        return grammar_from("json", rewritten(json.loads(text)))
    try:
        text = any_to_lark(text) if form == "grammar" else text
    except Exception as error:  # the library raises the bare class
        raise limits.invalid(str(error)[:300], "a grammar in Lark or GBNF") from None
    limits.check_lark(text)
    pieces, done, place = [], 0, 0
    while found := _EMBEDDED.search(text, place):
        place = found.end()
        if found[1]:
            schema, place = json.JSONDecoder().raw_decode(text, place)
            pieces += [text[done : found.end()], rewritten(schema)]
            done = place
    return grammar_from("lark", "".join(pieces) + text[done:])


def on_a_deep_stack(work: Callable[[], T], size: int = limits.MAX_COMPILE_BYTES // 4) -> T:
    """llguidance recurses along a chain of definitions, and overflows an ordinary stack."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    with _STACK_LOCK:
        usual = threading.stack_size(size)
        try:
            threading.Thread(target=run, name="grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)
    return result.result()


def build(vocabulary: LLTokenizer, text: str) -> LLMatcher:
    """It may be in llguidance's error state."""
    from llguidance import LLMatcher, LLParserLimits

    own = LLParserLimits(verbose_errors=False, max_items_in_row=limits.MAX_ITEMS_IN_ROW)
    matcher = LLMatcher(vocabulary, text, log_level=0, limits=own)
    matcher.compute_bitmask()  # the first is the dearest, and some faults show only here
    return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise limits.invalid(matcher.get_error().strip().partition("\n")[0][:300])
