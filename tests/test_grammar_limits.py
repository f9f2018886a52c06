"""No grammar takes the engine's memory or holds up the next one."""

import gc
import json
import threading
import weakref

import psutil
import pytest

from firstlight import FirstlightError
from firstlight import StructuredOutputsParams as Structured
from firstlight.conversation.parsers import forced
from firstlight.grammar import Constraint, Grammars, compiler
from firstlight.inputs.tokenizer import Tokenizer
from tests.support.checkpoints import EOS


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


def new_grammars(tokenizer):
    return Grammars(tokenizer, tokenizer.size, frozenset([EOS]), compact=False)


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return new_grammars(tokenizer)


def chain(link, last, count):
    return "".join(link.format(i=i, j=i + 1) for i in range(count)) + last.format(i=count)


def names(count, schema):
    return {f"name{i}": schema for i in range(count)}


MANY = "[ab]?" * 20_000
OPTIONAL, COSTLY = "optional parts", "too costly"
TOO_MUCH = {
    "lark": ("grammar", f'start: "x" /{MANY}c/', OPTIONAL),
    "gbnf": ("grammar", f'root ::= "x" {MANY} "c"', OPTIONAL),
    "regex": ("regex", "(a|)" * 5000, OPTIONAL),
    "keys": ("json", {"patternProperties": {MANY: {}}}, OPTIONAL),
    "embedded": ("grammar", "start: %json " + json.dumps({"pattern": MANY}), OPTIONAL),
    # Only the fifty-first mask would pay for it.
    "late": (
        "grammar",
        "start: /[0-9]{50}/ T0\n" + chain("T{i}: T{j} T{j}\n", "T{i}: /[ab]?/", 14),
        OPTIONAL,
    ),
    "classes": ("regex", r"\pL" * 100_000, COSTLY),
    "properties": (
        "json",
        {"properties": names(3000, {}), "additionalProperties": False, "minProperties": 1},
        COSTLY,
    ),
    "stack": ("grammar", "start: r0\n" + chain('r{i}: "a" r{j}\n', 'r{i}: "b"', 40_000), COSTLY),
    "time": ("regex", "(?i)" + r"\p{Any}" * 5000, COSTLY),
    "fuel": ("json", {"type": "integer", "multipleOf": 999_999_937}, "fuel"),
}


@pytest.mark.parametrize(("kind", "value", "words"), TOO_MUCH.values(), ids=TOO_MUCH)
def test_a_costly_grammar_is_refused_before_this_process_builds_it(
    grammars, monkeypatch, kind, value, words
):
    with monkeypatch.context() as patch, pytest.raises(FirstlightError, match=words):
        patch.delattr(compiler, "build")
        grammars.compile(Structured(**{kind: value}))
    assert grammars.compile(Structured(choice=[words]))


TOOL = {"properties": names(5, {"type": "string", "maxLength": 99, "description": "a" * 99})}
LARGE = {
    "choice": (Structured(choice=list(names(20_000, 0))), "name19999"),
    "enum": (Structured(json={"enum": list(names(10_000, 0))}), '"name9999"'),
    "oneOf": (Structured(json={"oneOf": [{"const": n} for n in names(3000, 0)]}), '"name9"'),
    "optional": (Structured(json={"properties": names(900, {})}), '{"name899": 1}'),
    "tools": (forced.required_grammar(names(512, TOOL), several=True), '[{"name": "name511", '),
    "rules": (
        Structured(grammar="start: r0\n" + chain('r{i}: "a" r{j}\n', 'r{i}: "b"', 2000)),
        "aaa",
    ),
    "repeats": (Structured(json={"minItems": 10**8}), "[1, 2"),
}


@pytest.mark.parametrize(("params", "text"), LARGE.values(), ids=LARGE)
def test_the_limits_are_above_what_people_send(grammars, params, text):
    assert grammars.compile(params, written=text).written


def test_the_cache_is_bounded_in_bytes_and_holds_no_matcher(grammars, monkeypatch):
    monkeypatch.setattr(compiler, "GRAMMAR_CACHE_BYTES", 2**20)
    for i in range(6):
        params = Structured(json={"title": f"{i}" * 200_000})
        [compiled] = grammars.compile(params).options
        assert grammars.compile(params).options == (compiled,)
        assert 0 < grammars.cached_bytes <= 2**20
    compiled = weakref.ref(compiled)
    assert compiled() is None


def test_a_known_grammar_does_not_wait_for_a_trial(grammars):
    params = Structured(regex="known")
    grammars.compile(params)
    with grammars._trials._lock:
        again = threading.Thread(target=grammars.compile, args=[params])
        again.start()
        again.join(30)
        assert not again.is_alive()


def test_a_lexer_that_gave_out_does_not_fail_later_choices(grammars, tokenizer):
    grammar = grammars.compile(Structured(regex="b|" + "a?" * 4000))
    first = Constraint(grammar, tokenizer, False)
    with pytest.raises(FirstlightError, match="lexer"):
        for _ in range(4000):
            first.mask(tokenizer.size, [])
            first.advance(tokenizer.token_id("a"))
    assert any(Constraint(grammar, tokenizer, False).mask(tokenizer.size, []))


def test_the_trial_process_is_replaced_if_it_dies_and_ends_with_its_engine(tokenizer):
    def started():
        own = (c for c in psutil.Process().children() if c not in earlier)
        return [child for child in own if "firstlight-grammars" in child.cmdline()]

    earlier, grammars = psutil.Process().children(), new_grammars(tokenizer)
    grammars.compile(Structured(regex="a"))
    [first] = started()
    first.kill()
    first.wait(30)
    grammars.compile(Structured(regex="b"))
    [second] = started()
    del grammars
    gc.collect()
    assert not second.is_running()
