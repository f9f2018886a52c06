"""Even a random model writes what its grammar allows."""

import json
import re
import threading
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from firstlight import LLM, FirstlightError, GuidedDecodingParams, SamplingParams
from firstlight import StructuredOutputsParams as Structured
from firstlight.grammar import compiler
from tests.support.runs import generate
from tests.support.servers import client_of, serving, serving_here

SCORE = {
    "type": "object",
    "properties": {
        "score": {"type": "integer", "minimum": 1, "maximum": 5},
        "ünit": {"type": "string", "maxLength": 3},
    },
    "required": ["score", "ünit"],
    "additionalProperties": False,
}
WORDS = ["yes", "yes!", 'a "b"', "北京 🙂", "a|b", ""]
HELLO = [{"role": "user", "content": "hello"}]


class Verdict(pydantic.BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


def is_score(text):
    jsonschema.validate(json.loads(text), SCORE)
    return True


def matches(pattern):
    return lambda text: re.fullmatch(pattern, text)


KINDS = [
    ("json", SCORE, is_score),
    ("json", json.dumps(SCORE), is_score),
    ("regex", r"[0-9]{3}-é[a-c]?", matches(r"[0-9]{3}-é[a-c]?")),
    ("choice", WORDS, WORDS.__contains__),
    ("grammar", 'root ::= "x=" digit digit\ndigit ::= [0-9]', matches(r"x=\d\d")),
    ("grammar", 'start: "(" start ")" | "o"', matches(r"\(*o\)*")),
]


@pytest.fixture(scope="module")
def client(tiny):
    with serving(tiny, "--served-model-name", "m") as server:
        yield client_of(server.url)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_offline(tiny, backend):
    llm = LLM(tiny, backend=backend, max_num_seqs=32)
    params = [
        SamplingParams(n=4, max_tokens=400, seed=1, structured_outputs=Structured(**{kind: value}))
        for kind, value, _ in KINDS
    ]
    outputs = llm.generate(["a"] * len(KINDS), params, use_tqdm=False)
    for output, (_, _, is_valid) in zip(outputs, KINDS, strict=True):
        assert all(is_valid(c.text) and c.finish_reason == "stop" for c in output.outputs)
    assert len({c.text for output in outputs for c in output.outputs}) > 2 * len(KINDS)


def test_the_older_spelling_and_the_options(llm):
    closed = {"disable_any_whitespace": True, "disable_additional_properties": True}
    guided = GuidedDecodingParams(json=Verdict, **closed)
    texts = [c.text for c in generate(llm, "a", guided_decoding=guided, n=8, max_tokens=99).outputs]
    assert all(text == json.dumps(Verdict.model_validate_json(text).model_dump()) for text in texts)
    spaced = Structured(json=SCORE, whitespace_pattern=r"\t")
    assert "\n" not in generate(llm, "a", structured_outputs=spaced, max_tokens=99).outputs[0].text


def test_a_grammar_outranks_the_rules_on_length(llm):
    def text(regex, **params):
        return (
            generate(llm, "a", structured_outputs=Structured(regex=regex), **params).outputs[0].text
        )

    assert text("ab", min_tokens=10) == text("ab", ignore_eos=True) == "ab"
    assert len(text("[0-9]*", min_tokens=10, logit_bias={1: 100})) == 10


@pytest.mark.parametrize(("kind", "value", "is_valid"), KINDS)
def test_online_in_both_spellings(client, kind, value, is_valid):
    request = {"model": "m", "seed": 2, "max_tokens": 400}
    new = client.chat.completions.create(
        **request, messages=HELLO, extra_body={"structured_outputs": {kind: value}}
    )
    old = client.completions.create(**request, prompt="a", extra_body={f"guided_{kind}": value})
    assert is_valid(new.choices[0].message.content) and is_valid(old.choices[0].text)


def test_response_format(client):
    request = {"model": "m", "messages": HELLO, "seed": 1, "max_tokens": 600}
    parsed = client.chat.completions.parse(**request, response_format=Verdict)
    assert isinstance(parsed.choices[0].message.parsed, Verdict)
    closing = {"logit_bias": {str(client_token): 5 for client_token in (3, 94)}}
    free = client.chat.completions.create(
        **request, **closing, response_format={"type": "json_object"}
    )
    assert isinstance(json.loads(free.choices[0].message.content), dict)


def test_a_structural_tag_binds_only_what_follows_its_trigger(llm):
    tag = {
        "structures": [{"begin": "@f", "schema": {"enum": [1, 2]}, "end": "!"}],
        "triggers": ["@"],
    }
    [at] = llm.get_tokenizer().encode("@")
    wanted = Structured(structural_tag=json.dumps(tag))
    text = (
        generate(llm, "a", structured_outputs=wanted, logit_bias={at: 5}, max_tokens=60, seed=1)
        .outputs[0]
        .text
    )
    followers = re.findall("@(...)", text, re.DOTALL)
    assert followers and set(followers) <= {"f1!", "f2!"} and re.sub("@...", "", text)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"guided_json": {"pattern": "(?=a"}}, "regex"),
        ({"guided_json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"guided_json": "{"}, "JSON schema"),
        ({"guided_json": {"description": "x" * 2**20}}, "1.00 MiB"),
        ({"guided_json": {"pattern": "a?" * 5000}}, "4,096"),
        ({"guided_regex": "("}, "constrained"),
        ({"guided_choice": []}, "one or more"),
        ({"guided_grammar": 'start: "x" /' + "[ab]?" * 20_000 + "c/"}, "20,000 optional parts"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "only one"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"structured_outputs": {"structural_tag": "[]"}}, "triggers"),
        ({"response_format": {"type": "json_schema"}}, "json_schema.schema"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_enforced_is_a_400(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.completions.create(model="m", prompt="a", extra_body=fields)


def test_other_requests_go_on_while_a_grammar_compiles(tiny, monkeypatch):
    begun, may_end, build = threading.Event(), threading.Event(), compiler.build

    def slow(*arguments):
        begun.set()
        assert may_end.wait(60)
        return build(*arguments)

    monkeypatch.setattr(compiler, "build", slow)
    with serving_here(LLM(tiny, served_model_name="m").llm_engine.core) as url:
        ask = client_of(url).completions.create
        request = {"model": "m", "prompt": "a", "timeout": 30}
        waiting = threading.Thread(
            target=ask, kwargs=request | {"extra_body": {"guided_regex": "b"}}
        )
        waiting.start()
        assert begun.wait(30) and ask(**request).choices and waiting.is_alive()
        may_end.set()
        waiting.join()


def test_a_grammar_that_gives_out_midway_fails_only_its_request(llm):
    costly = Structured(regex="a?" * 4000)
    with pytest.raises(FirstlightError, match="cannot be constrained"):
        generate(llm, "a", structured_outputs=costly, min_tokens=250, max_tokens=250)
    assert generate(llm, "a").outputs[0].token_ids
