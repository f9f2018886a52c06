"""Schemas as Pydantic and Zod write them: valid values are taken, and what is sampled is valid."""

import datetime
import enum
import ipaddress
import itertools
import json
import pathlib
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from firstlight import StructuredOutputsParams as Structured
from firstlight.conversation.parsers import forced
from firstlight.grammar import Constraint, Grammars
from firstlight.grammar.patterns import Rewritten
from firstlight.inputs.notices import warn_once
from firstlight.inputs.tokenizer import Tokenizer
from tests.support.checkpoints import EOS


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: bool


class Dog(BaseModel):
    kind: Literal["dog", "wolf"]
    lives: bool


class Pack(BaseModel):
    kind: Literal["pack"]
    leader: Annotated["Dog | Pack", Field(discriminator="kind", deprecated=True)]


class Colour(str, enum.Enum):
    red, green, blue = "red", "green", "blue"


class Level(enum.IntEnum):
    low, high = 1, 2


def decimal_of_2_12(ending):
    """Pydantic 2.12 writes these patterns for a Decimal, and later versions write none."""
    string = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*" + ending}
    return Annotated[Decimal, pydantic.WithJsonSchema(string)]


ID = "123e4567-e89b-42d3-a456-426614174000"
# A type, then values of it.
PYDANTIC = {
    "discriminated": (
        Annotated[Cat | Dog, Field(discriminator="kind")],
        {"kind": "cat", "lives": True},
    ),
    "recursive": (Pack, {"kind": "pack", "leader": {"kind": "wolf", "lives": True}}),
    "set": (set[str], ["a", "b"]),
    "set_enum": (frozenset[Colour], ["blue", "red"], []),
    "set_bool": (pydantic.conset(bool | None, min_length=2), [None, True]),
    "dict_literal": (dict[Literal["a"], int], {"a": 1}, {}),
    "dict_enum": (dict[Colour, bool], {"red": True, "blue": False}),
    "dict_uuid": (dict[uuid.UUID, bool], {ID: True}),
    "dict_length": (dict[pydantic.constr(max_length=2), bool], {"ab": True}),
    "tuple": (tuple[bool, Level], [True, 2]),
    "decimal": (decimal_of_2_12(r"\d*\.?\d*$"), "-1.50", ".5", "7"),
    "decimal_places": (decimal_of_2_12(r"\d*\.?\d{0,2}0*$"), "1.250"),
    "decimal_digits": (
        decimal_of_2_12(r"(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)"),
        "123.45",
    ),
    "fraction": (
        Annotated[Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})],
        "1/3",
    ),
    "datetime": (datetime.datetime, "2024-02-28T12:00:00Z"),
    "timedelta": (datetime.timedelta, "P1DT2H"),
    "uuid4": (pydantic.UUID4, ID),
    "path": (pathlib.Path, "/a/b"),
    "bytes": (bytes, "a"),
    "base64": (pydantic.Base64Bytes, "aGk="),
    "secret": (pydantic.SecretStr, "a"),
    "address": (pydantic.IPvAnyAddress, "10.0.0.1", "::1"),
    "interface": (ipaddress.IPv4Interface, "10.0.0.1/8"),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8"),
    "url": (pydantic.HttpUrl, "https://example.com/"),
    "json": (pydantic.Json[int], "1"),
    "size": (pydantic.ByteSize, 1, "1 KB"),
}
# Pydantic asks more of these than their schemas say.
STRICTER = {"datetime", "timedelta", "url", "size", "dict_uuid"}
CORPUS = json.loads((pathlib.Path(__file__).parent / "fixtures/zod_schemas.json").read_text()) | {
    name: {"schema": TypeAdapter(kind).json_schema(), "valid": valid}
    for name, (kind, *valid) in PYDANTIC.items()
}
# What the warning must name. Every other schema is enforced whole, with no warning.
UNENFORCED = {
    "set": "uniqueItems",
    "network": "ipv4network",
    "json": "contentSchema",
    "decimal_digits": "part of the pattern",
    "zod3-boundary": "part of the pattern",
    "zod4-boundary": "part of the pattern",
    "zod4-duration": "part of the pattern",
    "zod4-xor": "oneOf",
}


class Writer:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.size = self.tokenizer.size
        self.grammars = Grammars(self.tokenizer, self.size, frozenset([EOS]), compact=False)
        # Or a random text would seldom end.
        self.weights = np.ones(self.size)
        self.weights[[EOS, *(self.tokenizer.token_id(mark) for mark in '"]}/.')]] = 60

    def allowed(self, constraint):
        mask = np.frombuffer(constraint.mask(self.size, []), np.uint8)
        return np.flatnonzero(np.unpackbits(mask, bitorder="little"))

    def takes(self, params, text):
        grammar = self.grammars.compile(params, written=text)
        return grammar.written and EOS in self.allowed(Constraint(grammar, self.tokenizer, False))

    def samples(self, params, count):
        grammar, rng, found = self.grammars.compile(params), random.Random(0), []
        for _ in range(count):
            constraint, tokens = Constraint(grammar, self.tokenizer, False), []
            for _ in range(400):
                allowed = self.allowed(constraint)
                if (token := int(rng.choices(allowed, self.weights[allowed])[0])) == EOS:
                    found.append(self.tokenizer.decode(tokens))
                    break
                tokens.append(token)
                constraint.advance(token)
        assert found
        return found


@pytest.fixture(scope="module")
def writer(tiny):
    return Writer(tiny)


def validate(text, schema):
    """In Python's spelling of the one pattern that only JavaScript reads."""
    schema = json.dumps(schema).replace("[^]", r"[\\s\\S]").replace("w-.", "w.-")
    jsonschema.validate(json.loads(text), json.loads(schema.replace("[[", r"[\\[")))


@pytest.mark.parametrize("name", CORPUS)
def test_the_corpus(writer, name, caplog):
    warn_once.cache_clear()
    schema = CORPUS[name]["schema"]
    params = Structured(json=schema, disable_any_whitespace=True)
    for value in CORPUS[name]["valid"]:
        assert writer.takes(params, json.dumps(value, ensure_ascii=False))
    if name in UNENFORCED:
        [warning] = caplog.messages
        assert UNENFORCED[name] in warning
        return
    for text in writer.samples(params, 6):
        validate(text, schema)
        if name in PYDANTIC.keys() - STRICTER:
            TypeAdapter(PYDANTIC[name][0]).validate_json(text)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("discriminated", {"lives": True}),
        ("set_enum", ["red", "red"]),
        ("dict_literal", {"b": 1}),
        *(("decimal", text) for text in ("", "-.", "1e")),
        ("decimal_digits", "."),
        ("decimal_places", "1.234"),
        *(("zod4-password", text) for text in ("abc1", "abCd", "aC 1")),
        ("zod4-never", {"a": 1, "b": 1}),
        ("uuid4", ID.replace("-42d3", "-12d3")),
    ],
)
def test_near_misses_are_not_taken(writer, name, value):
    assert not writer.takes(Structured(json=CORPUS[name]["schema"]), json.dumps(value))


def test_forced_calls_and_structural_tags_are_rewritten_too(writer):
    fields = {name: PYDANTIC[name][0] for name in ("set_enum", "dict_literal", "decimal")}
    model = pydantic.create_model("Arguments", **fields, pack=Pack)
    schema = model.model_json_schema() | {"additionalProperties": False}
    tag = {"structures": [{"begin": "@", "schema": schema, "end": "!"}], "triggers": ["@"]}
    for text in writer.samples(forced.required_grammar({"f": schema}, several=False), 4):
        validate(json.dumps(json.loads(text)[0]["arguments"]), schema)
    for text in writer.samples(forced.named_grammar(schema), 4):
        validate(text, schema)
        assert writer.takes(Structured(structural_tag=json.dumps(tag)), f"So @{text}!")


def test_a_warning_is_given_once_and_escapes_the_users_text(writer, caplog):
    for title in "ab":
        schema = {"title": title, "type": "string", "format": "x\nERROR \x1b" + "y" * 999}
        writer.grammars.compile(Structured(json=schema))
    [warning] = caplog.messages
    assert warning.isprintable() and len(warning) < 300


def test_rewritten_patterns_mean_what_they_did():
    rng, exact = random.Random(0), 0
    texts = ["".join(t) for size in range(5) for t in itertools.product("ab.", repeat=size)]
    plain = ["a", "b?", "[ab]", r"\.", ".*", "a*", "(a|bb)", "b{2}", r"(a)\1"]
    looks = ["(?=a)", "(?=.*b)", "(?=b|.{2}$)", "(?!a)", "(?!ab|b$)", "(?![a.]*$)", "(?!$)"]
    looks += [
        r"(?!.*\.\.)",
        "(?!.*b)",
        "(?!.*ab)",
        "(?<=a)",
        r"\b",
        "(?:(?!a).|aa)?",
        "(?:(?!b).)*",
    ]
    for _ in range(400):
        parts = rng.choices(looks, k=rng.randint(1, 2)) + rng.sample(plain, rng.randint(1, 2))
        if rng.random() < 0.4:
            rng.shuffle(parts)
        pattern = "^" * (rng.random() < 0.8) + "".join(parts) + "$" * (rng.random() < 0.7)
        rewritten = Rewritten(pattern)
        options = [[re.compile(p) for p in (o.pattern, *o.conditions)] for o in rewritten.options]
        ours = {t for t in texts if any(all(p.search(t) for p in own) for own in options)}
        theirs = set(filter(re.compile(pattern).search, texts))
        assert ours == theirs if rewritten.is_exact else ours >= theirs, pattern
        exact += rewritten.is_exact
    assert exact > 80
