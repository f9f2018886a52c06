"""Conversations as agents send them, and templates as models ship them."""

import pytest

from firstlight import FirstlightError
from firstlight.inputs.chat import ChatTemplate
from firstlight.inputs.content import images_in
from firstlight.inputs.notices import warn_once

ASK = {"role": "user", "content": "hi"}
TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CONTENT = "{{ messages[-1].content }}"
CALLS = "{%% for m in messages %s %%}{%% for c in m.tool_calls %%}%s{%% endfor %%}{%% endfor %%}"
OBJECT = CALLS % ("", "{{ c.function.arguments | tojson }}")


@pytest.fixture(autouse=True)
def forget_warnings():
    warn_once.cache_clear()


def render(source, *messages, **variables):
    return ChatTemplate(source, {}).render(messages, variables=variables)


def calling(arguments):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


@pytest.mark.parametrize(
    ("role", "fields", "text"),
    [
        ("tool", {"content": None}, ""),
        ("tool", {}, ""),
        ("tool", {"content": {"é": [1, None]}}, '{"é": [1, null]}'),
        ("tool", {"content": [{"id": 1}]}, '[{"id": 1}]'),
        ("tool", {"content": 0}, "0"),
        ("tool", {"content": [{"type": "tool_reference", "name": "f"}]}, "f"),
        ("user", {"content": None}, ""),
        ("user", {"content": [{"type": "input_text", "text": "a"}, {"text": "b"}]}, "a\nb"),
        ("user", {"content": [{"type": "text", "text": None}, "b"]}, "b"),
        ("assistant", {"content": [{"type": "output_text", "text": "a", "annotations": []}]}, "a"),
        ("assistant", {"content": [{"type": "thinking", "thinking": "a"}, "b"]}, "a\nb"),
        ("assistant", {"content": [{"type": "refusal", "refusal": "No"}]}, "No"),
        ("assistant", {"content": None, "refusal": "No", "tool_calls": []}, "No"),
        ("system", {"content": ["x-anthropic-billing-header: cch=1", "Be brief"]}, "Be brief"),
    ],
)
def test_content(role, fields, text):
    assert render(CONTENT, {"role": role, **fields}) == text


@pytest.mark.parametrize(
    ("message", "words"),
    [
        ({"role": "user", "contnet": "hi"}, "a message with content"),
        ({"role": "user", "content": [{"type": "text", "txet": "hi"}]}, "txet"),
        ({"role": "user", "content": [{"type": "input_audio"}]}, "input_audio"),
        ({"role": "assistant", "tool_calls": [{"custom": {}}]}, "have a function"),
    ],
)
def test_what_would_be_lost_is_refused(message, words):
    with pytest.raises(FirstlightError, match=words):
        render(CONTENT, message)


def test_an_image_part_needs_no_type():
    messages = [{"role": "user", "content": [{"image_url": "data:,"}]}]
    assert [image.source for image in images_in(messages)] == ["data:,"]
    assert render("{{ messages[0].content[0].type }}", *messages) == "image"


@pytest.mark.parametrize(
    ("arguments", "text", "warnings"),
    [
        ('{"a":1}', '{"a": 1}', 0),
        ('"{\\"a\\": 1}"', '{"a": 1}', 0),
        *((empty, "{}", 0) for empty in ("", None, "null")),
        *((broken, "{}", 1) for broken in ('{"city": "Os', "[1]", 42)),
    ],
)
def test_arguments(arguments, text, warnings, caplog):
    assert render(OBJECT, ASK, calling(arguments), calling(arguments)) == text * 2
    assert len(caplog.messages) == warnings


@pytest.mark.parametrize(
    "source",
    [
        CALLS % ("", "{{ '' + c.function.arguments }}"),
        CALLS % ("", "{{ c.function.arguments }}"),
        CALLS % ("if m.content is none", "{{ '' + c.function.arguments }}"),  # as DeepSeek's
    ],
)
def test_a_template_that_wants_arguments_as_text(source):
    messages = ASK, calling({"é": True}), calling('{"cut": "of')
    assert render(source, *messages) == '{"é": true}{"cut": "of'


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (OBJECT + "{{ tools }}", []),
        (OBJECT + "weather", ["the tools"]),
        (OBJECT + "{{ tools if asked }}", ["the tools"]),
        ("{{ tools }}", ["earlier tool calls"]),
    ],
)
def test_a_template_that_drops_tools_is_warned_of_once(source, words, caplog):
    for _ in range(2):
        render(source, ASK, calling("{}"), tools=TOOLS)
    assert all(word in line for word, line in zip(words, caplog.messages, strict=True))


def test_calls_that_a_continuation_leaves_out_are_warned_of(caplog):
    ChatTemplate(CONTENT + OBJECT, {}).render(
        [calling("{}")], add_generation_prompt=False, continue_final_message=True
    )
    assert "write its beginning in content" in caplog.text


def test_text_is_parted_from_calls_for_a_template_that_writes_one_or_the_other():
    source = "{% for m in messages %}{{ m.content or '' }}{% endfor %}"
    source += CALLS % ("if m.content is none", "{{ '' + c.function.arguments }}")
    assert render(source, calling("{}") | {"content": "Well"}) == "Well{}"


def test_the_switch_for_thinking_has_a_second_name():
    switch = ChatTemplate("{{ thinking }}", {"enable_thinking": True})
    for variables, text in [
        ({}, "True"),
        ({"reasoning_effort": "none"}, "False"),
        ({"reasoning_effort": "none", "thinking": "own"}, "own"),
    ]:
        assert switch.render([ASK], variables=variables) == text


def test_reasoning_effort_switches_thinking():
    switch = ChatTemplate("{{ enable_thinking }}", {"enable_thinking": "default"})
    for variables, text in [
        ({}, "default"),
        ({"reasoning_effort": "none"}, "False"),
        ({"reasoning_effort": "low"}, "True"),
        ({"reasoning_effort": "none", "enable_thinking": True}, "True"),
    ]:
        assert switch.render([ASK], variables=variables) == text
    always = "<think>{{ '\n' }}"
    assert render(always, ASK, reasoning_effort="none") == "<think>\n\n</think>\n\n"
    assert render(always, ASK, reasoning_effort="high") == "<think>\n"
