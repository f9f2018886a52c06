"""Token ids are those of transformers, whichever files describe the tokenizer."""

import itertools
import json

import pytest
import transformers
from tokenizers import AddedToken, pre_tokenizers, processors

from firstlight.inputs.tokenizer import Tokenizer
from tests.support.checkpoints import byte_level_tokenizer, sentencepiece_tokenizer

TEXTS = [
    "hi</s>hi",
    "<s> the fox </s> the",
    " the  12345 cafe\u0301's\n\n  naps 日本 ",
    "a<think>the</think> <tool> the<tool>",
    "[PAD]<|endoftext|><unk> <image>the <mine>",
    "",
]


def entries(first, *tokens, **flags):
    """The two tokens of tokenizer.json, and more."""
    own = {i: {"content": token, "special": True} for i, token in enumerate(["<s>", "</s>"])}
    more = {i: {"content": token, **flags} for i, token in enumerate(tokens, first)}
    return {"added_tokens_decoder": own | more}


def variants(size):
    """Each has tokenizer_config.json's fields, and other files."""
    yield {}, {}
    for legacy, space in itertools.product([True, False], [True, False, None]):
        yield {"legacy": legacy, "add_prefix_space": space}, {}
    yield {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}, {}
    yield entries(size, "<think>", "</think>", special=False, normalized=False), {}
    yield entries(size, "<tool>", lstrip=True, rstrip=True, normalized=True), {}
    yield entries(size + 5, "<think>", special=True) | {"pad_token": "[PAD]"}, {}
    yield entries(size, "<tool>", special=False) | {"eos_token": "<tool>"}, {}
    yield {"added_tokens_decoder": {1: {"content": "</s>", "rstrip": True, "special": True}}}, {}
    yield {"pad_token": "[PAD]", "image_token": "<image>", "eos_token": "<mine>"}, {}
    yield {"additional_special_tokens": ["<tool>", "<think>"], "unk_token": None}, {}
    yield {"extra_special_tokens": {"image_token": "<image>"}}, {}
    yield {"extra_special_tokens": ["<tool>"], "split_special_tokens": True}, {}
    yield {"pad_token": "[PAD]"}, {"added_tokens.json": {"[PAD]": size + 1, "<think>": size}}
    older = {"eos_token": {"content": "<tool>", "lstrip": True}, "pad_token": "[PAD]"}
    older = {"special_tokens_map.json": older | {"additional_special_tokens": ["<mine>"]}}
    yield {"eos_token": "</s>"}, older
    yield {"eos_token": "</s>", **entries(size)}, older | {"added_tokens.json": {"<think>": size}}


def write(folder, stored, model_type, config, files=()):
    folder.mkdir(exist_ok=True)
    stored.save(str(folder / "tokenizer.json"))
    every = {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}
    for name, values in (every | dict(files)).items():
        (folder / name).write_text(json.dumps(values))
    return folder


def assert_same(folder, case=None):
    ours, theirs = Tokenizer(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for text, marked, skipped in itertools.product(TEXTS, [True, False], [True, False]):
        ids = theirs.encode(text, add_special_tokens=marked)
        assert ours.encode(text, marked) == ids, (case, text)
        assert ours.decode(ids, skipped) == theirs.decode(ids, skip_special_tokens=skipped), case
    assert ours.special_tokens == theirs.special_tokens_map, case


def llama2():
    stored = sentencepiece_tokenizer()
    stored.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return stored


def smollm():
    stored = byte_level_tokenizer()
    digits = pre_tokenizers.Digits(individual_digits=True)
    stored.pre_tokenizer = pre_tokenizers.Sequence([digits, stored.pre_tokenizer])
    return stored


@pytest.mark.parametrize(
    ("model_type", "declared", "make"),
    [
        ("llama", "LlamaTokenizer", llama2),
        ("llama", "PreTrainedTokenizerFast", llama2),
        ("llama", None, llama2),
        ("mistral", "LlamaTokenizer", llama2),
        ("mixtral", "LlamaTokenizerFast", llama2),
        ("llama", "GPT2Tokenizer", smollm),
        ("idefics3", "GPT2Tokenizer", smollm),
        ("smolvlm", "GPT2Tokenizer", smollm),
        ("granitemoe", "GPT2Tokenizer", smollm),
        ("deepseek_v3", "LlamaTokenizerFast", smollm),
        ("qwen2", "LlamaTokenizerFast", smollm),
        ("qwen3", "PreTrainedTokenizerFast", smollm),
        ("qwen3", "Qwen2Tokenizer", smollm),
        ("qwen3_vl_moe", None, smollm),
    ],
)
def test_ids_text_and_special_tokens_are_those_of_transformers(
    tmp_path, model_type, declared, make
):
    stored = make()
    for number, (config, files) in enumerate(variants(stored.get_vocab_size())):
        if declared == "GPT2Tokenizer" and config.get("add_prefix_space", 0) is None:
            continue  # transformers fails on it
        config = config | ({"tokenizer_class": declared} if declared else {})
        folder = write(tmp_path / str(number), stored, model_type, config, files)
        assert_same(folder, (config, files))


def test_a_published_tokenizer(smollm2):
    assert_same(smollm2)
    ours, text = Tokenizer(smollm2), "the fox é<|im_end|>" * 500
    assert ours.decode(ours.encode(text)) == text
    assert ours.decode(ours.encode(text), True) == text.replace("<|im_end|>", "")


def test_a_tokenizer_saved_as_vocab_and_merges(tmp_path):
    stored = byte_level_tokenizer()
    write(tmp_path, stored, "qwen2", entries(stored.get_vocab_size(), "<think>"))
    stored.model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    assert_same(tmp_path)


@pytest.mark.parametrize("kind", ["LlamaTokenizer", "CodeLlamaTokenizer"])
def test_no_space_is_put_after_a_special_token(tmp_path, kind):
    ours = Tokenizer(write(tmp_path, llama2(), "llama", {"tokenizer_class": kind, "legacy": False}))
    assert [ours.token_name(i) for i in ours.encode("hi</s>hi")[-3:]] == ["</s>", "h", "i"]
    assert f"follow transformers' {kind}" in ours.notes[0]


def test_files_that_disagree_are_named(tmp_path):
    stored = byte_level_tokenizer()
    size = stored.get_vocab_size()
    gpt2 = {"tokenizer_class": "GPT2Tokenizer"}
    assert Tokenizer(write(tmp_path, stored, "llama", gpt2 | entries(size, "<think>"))).notes == []
    stored.add_tokens([AddedToken("<mine>")])
    config = gpt2 | entries(size) | {"add_bos_token": True, "bos_token": "<s>"}
    moved, marker = Tokenizer(write(tmp_path, stored, "llama", config)).notes
    assert f"'<mine>' ({size})" in moved and "add_bos_token" in marker
    assert_same(tmp_path)


def test_a_class_for_another_kind_of_vocabulary_is_not_heeded(tmp_path):
    ours = Tokenizer(write(tmp_path, llama2(), "qwen2", {}))
    assert ours.decode(ours.encode("the fox", False)) == "the fox"
