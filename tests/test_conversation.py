"""The conversation layer, with no protocol around it, and the ways in that share it."""

from dataclasses import replace

import httpx
import pytest

from firstlight import LLM, SamplingParams
from firstlight.conversation.chat import Conversation, Turn
from firstlight.conversation.events import CallDelta, Reasoning, Text
from firstlight.conversation.tools import NamedTool
from tests.support.servers import serving_here

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}{{ mood }}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{# <think> <tool_call> #}"
)
TOOLS = [{"type": "function", "function": {"name": name}} for name in "fg"]
CHAT = Conversation(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, max_model_len=128, chat_template=TEMPLATE, tool_call_parser="hermes")


def events(llm, pieces, **changes):
    turn = Turn(llm.llm_engine.client.startup, replace(CHAT, **changes), SamplingParams())
    parser = turn.parser()
    return [e for i, p in enumerate(pieces, 1) for e in parser.push(p, last=i == len(pieces))]


def test_text_becomes_events(llm):
    calls = [f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>' for name in "fg"]
    pieces = ["<think>Hm</th", "ink>So", *calls]
    *start, first, second = events(llm, pieces)
    assert start == [Reasoning("Hm"), Text("So")] and first.id != second.id
    assert [first, second] == [
        CallDelta(0, "{}", first.id, "f"),
        CallDelta(1, "{}", second.id, "g"),
    ]
    assert [e.name for e in events(llm, pieces, parallel_calls=False)[2:]] == ["f"]


def test_the_arguments_of_a_named_call_come_as_they_are_written(llm):
    first, rest = events(llm, ["{", "}"], tool_choice=NamedTool("g"))
    assert [first, rest] == [CallDelta(0, "{", first.id, "g"), CallDelta(0, "}")] and first.id


def test_every_way_in_renders_the_same_prompt(llm):
    fields = {
        "messages": [*CHAT.messages, {"role": "assistant", "content": "Well"}],
        "tools": TOOLS,
        "chat_template_kwargs": {"mood": "calm "},
        "add_generation_prompt": False,
        "continue_final_message": True,
    }
    [output] = llm.chat(sampling_params=SamplingParams(max_tokens=1), use_tqdm=False, **fields)
    assert output.prompt == "f g calm user:Hi;assistant:Well"
    with serving_here(llm.llm_engine.core) as url:
        counted = httpx.post(f"{url}/tokenize", json=fields).json()
        fields |= {"max_tokens": 1, "return_token_ids": True}
        answered = httpx.post(f"{url}/v1/chat/completions", json=fields).json()
    assert counted["tokens"] == answered["prompt_token_ids"] == output.prompt_token_ids
