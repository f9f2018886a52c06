"""Text from tokens, stop strings and chat templates."""

import random

import pytest

from firstlight import LLM, FirstlightError
from firstlight.engine.text import Detokenizer, StopStrings
from firstlight.inputs.chat import ChatTemplate
from firstlight.inputs.tokenizer import Tokenizer
from tests.support import checkpoints

WORDS = ["the", " the", " ", "  ", "fox", "é", "日本語", "🙂", "\n", "</s>", "\ufffd!"]
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(params=[checkpoints.byte_level_tokenizer, checkpoints.sentencepiece_tokenizer])
def tokenizer(request, tmp_path):
    inner = request.param()
    inner.enable_truncation(3)
    inner.save(str(tmp_path / "tokenizer.json"))
    return Tokenizer(tmp_path)


@pytest.mark.parametrize("skip", [True, False])
def test_pieces_join_to_the_whole_text(tokenizer, skip):
    rng = random.Random(0)
    for _ in range(300):
        start, rest = ("".join(rng.choices(WORDS, k=k)) for k in (3, 12))
        prompt, whole = tokenizer.encode(f"a{start}"), tokenizer.encode(f"a{start}{rest}")
        if whole[: len(prompt)] != prompt:
            continue
        text = Detokenizer(tokenizer, prompt, skip)
        pieces = [text.push(token) for token in whole[len(prompt) :]]
        assert tokenizer.decode(prompt, skip) + "".join(pieces) + text.flush() == tokenizer.decode(
            whole, skip
        )


def test_an_unfinished_character_is_held_back_until_the_end(tokenizer):
    a, *emoji = tokenizer.encode("a🙂")[-5:]
    text = Detokenizer(tokenizer, [a], True)
    assert [text.push(token) for token in emoji[:3]] == ["", "", ""]
    assert set(text.flush()) == {"\ufffd"}


def test_token_bytes_spell_the_text_even_within_a_character(tokenizer):
    text = " the fox 日本 🙂"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(f"a{text}"))).endswith(
        text.encode()
    )


@pytest.mark.parametrize("include", [True, False])
def test_stop_strings_cut_the_same_however_the_text_is_split(include):
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 5))) for _ in range(rng.randint(1, 3))]
        pieces = ["".join(rng.choices("abc", k=rng.randint(0, 4))) for _ in range(8)]
        text = expected = "".join(pieces)
        for end in range(len(text) + 1):
            if ended := [stop for stop in stops if text[:end].endswith(stop)]:
                expected = text[: end if include else end - max(map(len, ended))]
                break
        guard, shown = StopStrings(stops, include), ""
        for piece in pieces:
            safe, stop = guard.push(piece)
            shown += safe
            if stop:
                break
        assert shown + guard.flush() == expected


def test_a_users_text_is_never_run_as_a_template():
    messages = [{"role": "user", "content": [{"type": "text", "text": "{{ 7 * 7 }}"}, "{% x %}"]}]
    rendered = ChatTemplate(checkpoints.TEMPLATE, {}).render(messages)
    assert rendered == "<s>user: {{ 7 * 7 }}\n{% x %}</s><s>assistant:"


def test_continuing_the_final_message():
    messages = [*HELLO, {"role": "assistant", "content": "Well, "}]
    template = ChatTemplate(checkpoints.TEMPLATE, {})
    rendered = template.render(messages, add_generation_prompt=False, continue_final_message=True)
    assert rendered == "<s>user: hi</s><s>assistant: Well, "


def test_templates_get_the_dialect_of_transformers():
    source = "{{ bos_token }}{% generation %}{{ x | tojson }}{% endgeneration %}"
    rendered = ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO, variables={"x": ["é<"]})
    assert rendered == '<s>["é<"]'


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__[1] }}", "unsafe"),
        ("{% if %}", "does not compile"),
        (None, "no chat template"),
    ],
)
def test_a_template_that_fails_says_why(source, words):
    with pytest.raises(FirstlightError, match=words):
        ChatTemplate(source, {}).render(HELLO)


def test_which_template_wins(scratch, tmp_path):
    def prompt(**options):
        return LLM(scratch, **options).chat(HELLO, use_tqdm=False)[0].prompt

    assert prompt() == "<s>user: hi</s><s>assistant:"
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]
    checkpoints.edit_json(scratch / "tokenizer_config.json", chat_template=named)
    assert prompt() == "listed"
    (scratch / "chat_template.jinja").write_text("file {{ eos_token }}")
    assert prompt() == "file </s>"
    assert prompt(chat_template="{{ 'flag' }}") == "flag"
    (tmp_path / "mine.jinja").write_bytes(b"\xef\xbb\xbfmy\r\nfile\r\n")
    assert prompt(chat_template=tmp_path / "mine.jinja") == "my\nfile"
