"""Fields that we do not know, and the sampling fields that depend on the text."""

import logging

import httpx
import openai
import pytest

from firstlight import LLM, FirstlightError, SamplingParams, StructuredOutputsParams
from firstlight.inputs.notices import warn_once
from tests.support.checkpoints import copy_checkpoint, edit_json
from tests.support.runs import generate
from tests.support.servers import client_of, serving_here

HELLO = [{"role": "user", "content": "hello"}]
NAME = "org/tiny model"


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    """It has the special tokens <|eot|>, <think> and </think>."""
    import tokenizers

    folder = copy_checkpoint(tiny, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|eot|>", "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>{% endif %}"
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    (folder / "chat_template.jinja").write_text(template)
    return LLM(folder, max_model_len=256, served_model_name=NAME)


@pytest.fixture(scope="module")
def client(marked):
    with serving_here(
        LLM(marked.plan.settings.model, served_model_name=NAME).llm_engine.core
    ) as url:
        yield client_of(url)


def chat(client, **fields):
    fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True} | fields
    return client.chat.completions.create(model=NAME, messages=HELLO, extra_body=fields)


def test_unknown_fields_change_nothing_and_are_logged_once(client, caplog):
    warn_once.cache_clear()
    extra = {"verbosity": "low", "prediction": {"type": "content", "content": "a"}, "best_of": 2}
    extra |= {"session_id": "s", "cache_prompt": True, "temprature": 2, "a\nb": 1}
    extra |= {"response_format": {"type": "text", "shema": {}}}
    with caplog.at_level(logging.WARNING, "firstlight"):
        replies = [chat(client, **extra).choices for _ in range(2)]
    assert replies == [chat(client).choices] * 2 and len(caplog.messages) == len(extra)
    assert all("\n" not in message for message in caplog.messages)
    [typo] = [message for message in caplog.messages if "'temprature'" in message]
    assert "Did you mean temperature?" in typo and "'response_format.shema'" in caplog.text


@pytest.mark.parametrize(
    "fields", [{"temprature": 0}, {"stream": True, "stream_options": {"include_usag": True}}]
)
def test_the_strict_check_is_there_for_the_asking(tiny, fields):
    with serving_here(LLM(tiny, strict_request_fields=True).llm_engine.core) as url:
        reply = httpx.post(f"{url}/v1/completions", json={"prompt": "a", "user": "me", **fields})
    assert reply.status_code == 400 and "Did you mean" in reply.json()["error"]["message"]


def test_one_model_by_its_id(client):
    assert client.models.retrieve(NAME) == client.models.list().data[0]
    assert httpx.get(f"{client.base_url}models/org/tiny%20model").json()["id"] == NAME
    with pytest.raises(openai.NotFoundError, match="tiny model"):
        client.models.retrieve("gpt-4")


@pytest.mark.parametrize(
    ("header", "field", "expected"),
    [("mine 1", None, "mine 1"), ("mine", "other", "mine"), (None, "other", "other")],
)
def test_a_request_keeps_the_id_that_it_brings(client, header, field, expected):
    url, headers = f"{client.base_url}chat/completions", {"X-Request-Id": header} if header else {}
    body = {"messages": HELLO, "max_tokens": 1, "request_id": field}
    reply = httpx.post(url, json=body, headers=headers)
    assert (reply.json()["id"], reply.headers["x-request-id"]) == (f"chatcmpl-{expected}", expected)
    assert httpx.post(url, json={}, headers={"X-Request-Id": "a"}).headers["x-request-id"] == "a"
    reply = httpx.post(url, json=body | {"request_id": "a\r\nSet-Cookie: b"})
    assert (
        reply.json()["id"] == f"chatcmpl-{reply.headers['x-request-id']}" and "\r" not in reply.text
    )


def tokens(llm, prompt="the fox", **params):
    params = {"temperature": 0, "ignore_eos": True, "max_tokens": 40} | params
    return generate(llm, prompt, **params).outputs[0].token_ids


@pytest.mark.parametrize("length", [1, 2, 3])
def test_bad_words_are_never_completed_and_change_nothing_before(llm, length):
    """The bias makes a short text that repeats, and so one that is drafted too."""
    tokenizer = llm.get_tokenizer()
    [x], [y], [z] = (tokenizer.encode(letter, add_special_tokens=False) for letter in "7%&")
    asked = {"allowed_token_ids": [x, y, z], "logit_bias": {x: 90, y: 50}}
    assert tokens(llm, **asked) == [x] * 40
    barred = tokens(llm, bad_words=["7" * length], **asked)
    assert barred == (([x] * (length - 1) + [y]) * 40)[:40]


def test_a_bad_word_is_barred_with_its_space_too(client, marked):
    [plain], [spaced] = (marked.get_tokenizer().encode(w, False)[-1:] for w in ("7", " the"))
    bias = {"logit_bias": {plain: 100, spaced: 90}, "return_token_ids": True}
    assert set(chat(client, bad_words=["7"], **bias).choices[0].token_ids) == {spaced}
    assert spaced not in chat(client, bad_words=["7", "the"], **bias).choices[0].token_ids


def test_bad_words_give_way_to_a_grammar_but_cannot_bar_everything(llm):
    for regex, text in (("[78]{3}", "888"), ("7", "7")):
        asked = {"structured_outputs": StructuredOutputsParams(regex=regex), "bad_words": ["7"]}
        assert generate(llm, "a", **asked).outputs[0].text == text
    with pytest.raises(FirstlightError, match="bar every allowed token"):
        tokens(llm, bad_words=["7"], allowed_token_ids=llm.get_tokenizer().encode("7", False))


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_thinking_budget_closes_the_reasoning_and_the_answer_follows(client, marked, budget):
    close = marked.get_tokenizer().token_id("</think>")
    asked = {"chat_template_kwargs": {"enable_thinking": True}, "return_token_ids": True}
    asked |= {"logit_bias": {close: -100}}
    [free] = chat(client, **asked).choices
    [held] = chat(client, thinking_token_budget=budget, guided_regex="[0-9]{3}", **asked).choices
    assert not free.message.content and held.token_ids[:budget] == free.token_ids[:budget]
    assert held.token_ids[budget] == close and held.message.content.isdigit()


def test_a_thinking_budget_counts_only_reasoning(marked, llm):
    tokenizer = marked.get_tokenizer()
    opener, close = tokenizer.token_id("<think>"), tokenizer.token_id("</think>")
    assert tokens(marked, thinking_token_budget=0) == tokens(marked)
    opened = tokens(marked, thinking_token_budget=2, logit_bias={opener: 100}, max_tokens=6)
    assert opened == [opener] * 3 + [close] + [opener] * 2
    closed = tokens(marked, "<think>", thinking_token_budget=2, logit_bias={close: 100})
    assert closed == [close] * 40
    # Here the tags are several tokens each.
    spelt = llm.get_tokenizer().encode("</think>", False)
    assert tokens(llm, "a<think>\n", thinking_token_budget=3)[3 : 3 + len(spelt)] == spelt


@pytest.mark.parametrize(
    ("stop", "include", "text", "count"),
    [
        ("<|eot|>", False, "", 1),
        ("<|eot|>", True, "<|eot|>", 1),
        ("<|eot|><|eot|>", False, "", 2),
        ("<|eot|>x", False, "", 5),
    ],
)
def test_a_stop_string_sees_special_tokens_that_the_text_leaves_out(
    marked, stop, include, text, count
):
    bias = {marked.get_tokenizer().token_id("<|eot|>"): 100}
    asked = {"logit_bias": bias, "max_tokens": 5, "include_stop_str_in_output": include}
    [output] = generate(marked, "a", stop=[stop], **asked).outputs
    assert (output.text, len(output.token_ids)) == (text, count)
    assert output.stop_reason == (stop if count < 5 else None)


def test_metrics_are_in_order(llm):
    params = SamplingParams(n=2, max_tokens=3, ignore_eos=True)
    m = llm.generate("a", params, use_tqdm=False)[0].metrics
    assert m.queued_ts < m.scheduled_ts < m.first_token_ts < m.last_token_ts
    assert m.arrival_time < m.first_scheduled_time < m.first_token_time < m.finished_time
    assert m.num_generation_tokens == 6 and m.first_token_latency > m.time_in_queue
