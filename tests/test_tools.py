"""Tool calls and reasoning, through the real openai client."""

import json
import random
from functools import partial

import jsonschema
import openai
import pytest
import tokenizers

from firstlight import LLM
from firstlight.conversation.parsers.reasoning import thinks_first
from tests.support.checkpoints import EOS, byte_level_tokenizer, copy_checkpoint
from tests.support.puppets import ASK, Puppet, both_ways, scripted, summary
from tests.support.servers import client_of, serving, serving_here

PLACE = {
    "type": "object",
    "properties": {
        "city": {"$ref": "#/$defs/city"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["city", "days"],
    "$defs": {"city": {"enum": ["Oslo", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PLACE}},
    {"type": "function", "function": {"name": "now"}},
]
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }} {% endfor %}
{%- for m in messages %}{{ m.role }}:{% if m.reasoning_content %}<think>{{ m.reasoning_content }}
{%- endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function.arguments.city }}
{%- endfor %};{% endfor %}{% if enable_thinking is false %}<think></think>{% endif %}"""
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"]


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    """Its markers are special tokens, which a plain reply would hide."""
    folder = copy_checkpoint(tiny, tmp_path_factory.mktemp("tools") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


CALL = '{"name": "weather", "arguments": {"city": "Zürich", "days": 2}}'
WEATHER = ("weather", {"city": "Zürich", "days": 2})
NAMED = {"type": "function", "function": {"name": "weather"}}
NOW = '{"name": "now", "arguments": {}}'
WRITTEN = {
    None: f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{NOW}</tool_call>",
    "llama3_json": f"<|python_tag|>{CALL}; {NOW}",
    "mistral": f"[TOOL_CALLS][{CALL}, {NOW}]",
    "qwen3_xml": "<tool_call><function=weather><parameter=city>Zürich</parameter>"
    "<parameter=days>2</parameter></function></tool_call><function=now></function>",
}


@pytest.mark.parametrize("parser", WRITTEN)
def test_calls_that_the_model_chooses(folder, parser):
    puppet, rng = Puppet(folder, tool_call_parser=parser), random.Random(0)
    text = f"<think>北京?</think>{WRITTEN[parser]}"
    calls = [WEATHER, ("now", {})]

    def says(text, rng=None):
        return lambda: puppet.script.__init__([*puppet.tokens(text, rng), EOS])

    with serving_here(puppet.llm.llm_engine.core) as url:
        client = client_of(url)
        for cutter in [None, *[rng] * 4]:
            [choice] = both_ways(client, says(text, cutter), tools=TOOLS)
            assert summary(choice) == ("北京?", None, calls, "tool_calls")
            assert len({call.id for call in choice.message.tool_calls}) == 2
        [choice] = both_ways(client, says(text + " HALT more", rng), tools=TOOLS, stop=" HALT")
        assert summary(choice) == ("北京?", None, calls, "tool_calls")
        [choice] = both_ways(client, says(text), tools=TOOLS, parallel_tool_calls=False)
        assert summary(choice)[2] == calls[:1]
        [choice] = both_ways(client, says(text), tools=TOOLS, tool_choice="none")
        assert "Zürich" in choice.message.content and choice.finish_reason == "stop"
        hidden = {"include_reasoning": False}
        [choice] = both_ways(client, says("<think>a</think>b"), tools=TOOLS, extra_body=hidden)
        assert summary(choice) == (None, "b", [], "stop")


def test_a_grammar_waits_for_the_reasoning(folder):
    puppet = Puppet(folder)
    named = {"tools": TOOLS, "tool_choice": NAMED}
    with serving_here(puppet.llm.llm_engine.core) as url:
        client = client_of(url)
        thought = puppet.tokens("<think>no { json</think>")
        [choice] = both_ways(client, lambda: puppet.script.extend(thought), **named)
        reasoning, _, [(_, arguments)], _ = summary(choice)
        assert reasoning == "no { json"
        jsonschema.validate(arguments, PLACE)
        spelt = [token for letter in "<think>b" for token in puppet.tokens(letter)]
        says = partial(puppet.script.extend, [*thought, *spelt])
        [choice] = both_ways(client, says, extra_body={"guided_regex": "[<a-z>]{8}"})
        assert summary(choice)[:2] == ("no { json", "<think>b")
        direct = {"chat_template_kwargs": {"enable_thinking": False}}
        assert summary(both_ways(client, **named, extra_body=direct)[0])[0] is None
        [choice] = both_ways(client, scripted(puppet, "<think>a"), reasoning_effort="none")
        assert summary(choice)[:2] == (None, "a")


FORMAT = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"type": "object"}}}


@pytest.mark.parametrize("parser", WRITTEN)
def test_with_a_format_the_output_is_calls_or_the_format(folder, parser):
    puppet = Puppet(folder, tool_call_parser=parser)
    written = WRITTEN[parser].replace("<function=now></function>", "")
    written = written.replace("arguments", "parameters") if parser == "llama3_json" else written
    request = {"tools": TOOLS, "response_format": FORMAT}
    with serving_here(puppet.llm.llm_engine.core) as url:
        client = client_of(url)
        [choice] = both_ways(client, scripted(puppet, f"<think>a</think>{written}"), **request)
        _, content, calls, reason = summary(choice)
        assert (content, calls[0], reason) == (None, WEATHER, "tool_calls")
        answer = json.dumps({"name": "now", "x": "[TOOL_CALLS]now{}<function=now></function>"})
        spelled = [token for letter in answer for token in puppet.tokens(letter)]
        [choice] = both_ways(client, lambda: puppet.script.extend([*spelled, EOS]), **request)
        assert summary(choice) == (None, answer, [], "stop")
        puppet.script.extend(puppet.tokens("{"))
        [choice] = client.chat.completions.create(
            model="m", messages=ASK, tool_choice=NAMED, max_tokens=99, **request
        ).choices
        jsonschema.validate(summary(choice)[2][0][1], PLACE)


def test_continuing_a_final_message(folder):
    puppet = Puppet(folder)
    named, required = ({"tools": TOOLS, "tool_choice": own} for own in (NAMED, "required"))
    half = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zür'
    rest, regex = 'ich", "days": 2}', {"guided_regex": "It is [ab]"}
    with serving_here(puppet.llm.llm_engine.core) as url:
        for begun, text, fields, expected in [
            ("<think>Hm</think>It is", " so", {}, (None, " so", [])),
            ("<think>Hm", "m</think>So", {}, ("m", "So", [])),
            (half, rest + "}</tool_call>", {"tools": TOOLS}, (None, None, [WEATHER])),
            (half, rest + "}]", required, (None, None, [WEATHER])),
            (half, rest, named, (None, None, [WEATHER])),
            ("Let me see.", '{"city": "Zür' + rest, named, (None, None, [WEATHER])),
            ('{"a": ', "1}", {"tools": TOOLS, "response_format": FORMAT}, (None, "1}", [])),
            ("<think>Hm</think>\nIt is", " b", regex, (None, " b", [])),
            ("<think>Hm", "m</think>It is a", regex, ("m", "It is a", [])),
            ("Answer: ", "It is a", regex, (None, "It is a", [])),
        ]:
            messages = [*ASK, {"role": "assistant", "content": begun}]
            fields = fields | {"continue_final_message": True, "add_generation_prompt": False}
            [choice] = both_ways(
                client_of(url), scripted(puppet, text), messages=messages, extra_body=fields
            )
            assert summary(choice)[:3] == expected


def test_unparsed_text_knows_where_its_prompt_ends(folder):
    startup = LLM(folder, reasoning_parser="deepseek_r1").llm_engine.core.startup
    for prompt, thinking in [
        ("<think>Hm</think>It is", False),
        ("<think>Hm" + " hm" * 200, True),
        ("<think>Hm</think>Yes</s>user: Why?</s>", True),
    ]:
        assert thinks_first(prompt, startup) is thinking
        assert thinks_first(startup.tokenizer.encode(prompt), startup) is thinking


def test_a_conversation_can_carry_its_calls_back(folder):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "f", "arguments": '{"city": "Oslo"}'},
    }
    messages = [
        {"role": "developer", "content": "d"},
        {"role": "assistant", "content": None, "reasoning": "r", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "cold"},
    ]
    [output] = LLM(folder).chat(messages, tools=TOOLS, use_tqdm=False)
    assert output.prompt == "weather now system:d;assistant:<think>r<tool_call>Oslo;tool:cold;"


@pytest.fixture(scope="module")
def plain(tiny):
    """A random model, whose template knows nothing of tools."""
    with serving(tiny, "--served-model-name", "m", "--enable-auto-tool-choice") as server:
        yield client_of(server.url)


def test_forced_calls_need_nothing_of_the_template(plain):
    schemas = {"weather": PLACE, "now": {"const": {}}}
    seen = set()
    closing = {str(byte_level_tokenizer().token_to_id("]")): 3}  # or the list may never end
    for choice in both_ways(plain, tools=TOOLS, tool_choice="required", n=12, logit_bias=closing):
        _, content, calls, reason = summary(choice)
        assert (content, reason) == (None, "tool_calls") and calls
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name])
            seen.add(name)
    assert seen == set(schemas)
    single = both_ways(plain, tools=TOOLS, tool_choice="required", parallel_tool_calls=False, n=8)
    assert {len(choice.message.tool_calls) for choice in single} == {1}
    [named] = both_ways(
        plain, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}}
    )
    assert summary(named) == (None, None, [("now", {})], "stop")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": TOOLS}, "--tool-call-parser"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "x"}}}, "'weather', 'now'"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": TOOLS * 300, "tool_choice": "none"}, "at most 512"),
        ({"tools": TOOLS, "tool_choice": "required", "guided_regex": "a"}, "regex too"),
        ({"chat_template": "{{ 1 }}"}, "--trust-request-chat-template"),
    ],
)
def test_what_cannot_be_honoured_is_a_400(plain, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        plain.chat.completions.create(model="m", messages=ASK, extra_body=fields)
