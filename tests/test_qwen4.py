"""Qwen4's n-grams and pooled index: what they remember across chunks, and how they are stored."""

import numpy as np
import pytest
import torch

from firstlight import LLM, SamplingParams, plan
from firstlight.errors import FirstlightError
from tests.support.checkpoints import EOS, VARIANTS, copy_checkpoint, write_checkpoint
from tests.support.matrix import rest
from tests.support.oracle import error_ratios, true_logprobs
from tests.support.runs import all_logprobs, random_tokens
from tests.test_export import export, load, tensors_in, theirs  # noqa: F401

CUDA = {"backend": "cuda", "dtype": "float16", "max_model_len": 128, "max_num_seqs": 4}
# Small enough for Triton's interpreter, which then passes the budget within a few tokens.
SMALL = VARIANTS["qwen4-exp"][1] | {"num_hidden_layers": 2, "ple_layer_ids": [1]}
SMALL |= {"num_experts": 2, "num_experts_per_tok": 2, "indexer_budget": 4}
SMALL |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "num_attention_heads": 2}


def with_ends(count, seed=0):
    """Some come alone, some one token apart, and some side by side."""
    tokens = random_tokens(count, seed)
    return [EOS if at % 23 in (3, 5, 10, 11) else token for at, token in enumerate(tokens)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), "qwen4_moe_text", **SMALL)


def ratio(folder, truth=None, **options):
    tokens, logprobs = all_logprobs(folder, with_ends(70), 4, dtype="float32", **options)
    return max(error_ratios(truth or folder, tokens, logprobs, 70, "float32"))


@pytest.mark.parametrize(
    "options",
    [
        {"max_num_batched_tokens": 3},
        rest({"max_num_batched_tokens": 1}),
        {"max_num_batched_tokens": 3, "backend": "reference"},
        rest({"tensor_parallel_size": 3, "max_num_batched_tokens": 5}),
        rest({"tensor_parallel_size": 8}),
        rest({"pipeline_parallel_size": 3}),
        rest({"tensor_parallel_size": 2, "backend": "reference"}),
    ],
    ids=str,
)
def test_ngrams_restart_at_eos_in_any_chunks_and_split(variant, options):
    assert ratio(variant("qwen4-exp"), **options) <= 1


@pytest.mark.parametrize(
    "change",
    [{"eos_token_id": [0, EOS]}, {"indexer_compress_ratio": 2}, {"indexer_budget": 40}],
    ids=str,
)
def test_wrong_twins(variant, change):
    assert ratio(variant("qwen4-exp"), hf_overrides=change) > 50


def test_the_tables_layers_count_from_one(variant):
    [missing, *_] = plan(variant("qwen4-exp"), hf_overrides={"ple_layer_ids": [2]}).problems
    assert "layers.1.ple." in missing.found


def test_layers_are_indexed_though_the_config_says_full_attention(variant):
    kinds = ["linear_attention", "full_attention", "linear_attention"]
    assert ratio(variant("qwen4-exp"), hf_overrides={"layer_types": kinds}) <= 1


@pytest.mark.exhaustive
def test_two_tables_of_longer_ngrams(tmp_path):
    sizes = {"ple_layer_ids": [3, 1], "ngram_size": 4, "ple_embed_dim": 48, "seed": 7}
    sizes |= {"ple_conv_kernel_size": 3, "indexer_compress_ratio": 8, "indexer_budget": 16}
    folder = write_checkpoint(tmp_path, "qwen4_exp_text", **VARIANTS["qwen4-exp"][1] | sizes)
    assert ratio(folder, max_num_batched_tokens=5) <= 1


@pytest.mark.exhaustive
def test_a_table_that_is_stored_whole(variant, tmp_path, export):  # noqa: F811
    model_type, config, _ = VARIANTS["qwen4-exp"]
    whole = write_checkpoint(tmp_path / "whole", model_type, fused=True, **config)
    assert any(name.endswith("ngram_embedding.weight") for name in tensors_in(whole))
    assert ratio(whole, truth=variant("qwen4-exp"), tensor_parallel_size=2) <= 1
    np.testing.assert_array_equal(theirs(load(export(whole))), theirs(load(whole)))


def test_a_quantised_export_has_the_whole_table_and_its_constants(variant, export):  # noqa: F811
    before = tensors_in(variant("qwen4-exp"))
    after = tensors_in(export(variant("qwen4-exp"), "--quantization", "int8"))
    module = "model.layers.2.ple.ple_embedding"
    parts = [before[f"{module}.ngram_embedding.shard_{n}.weight"] for n in range(3)]
    assert torch.equal(after[f"{module}.ngram_embedding.weight"], torch.cat(parts))
    assert torch.equal(*(own[f"{module}.layer_multipliers"] for own in (before, after)))


def test_stored_multipliers_must_be_the_configs(variant):
    with pytest.raises(
        FirstlightError, match=r"layer_multipliers is not what config\.json implies"
    ):
        LLM(variant("qwen4-exp"), hf_overrides={"seed": 5})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("ple_layer_ids", [0]),
        ("ple_embed_dim", 161),
        ("ngram_vocab_size_base", 2**30),
        ("eos_token_id", None),
        ("indexer_kv_heads", 2),
        ("indexer_compress_ratio", 3),
        ("indexer_budget", 37),
        ("output_gate_type", "tanh"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(variant, tmp_path, key, value):
    folder = copy_checkpoint(variant("qwen4-exp"), tmp_path / "bad", **{key: value})
    assert plan(folder).problems[0].what.startswith(key)


def gpu_errors(folder, lengths, **options):
    """Of sequences that share steps, at each token. A decoded one's is known only on the device."""
    llm, followed = LLM(folder, max_logprobs=-1, **CUDA | options), []
    runner, start = llm.llm_engine.core.runner, llm.llm_engine.core.runner.start
    runner.start = lambda chunks: followed.extend(c.follows for c in chunks) or start(chunks)
    params = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True, logprobs=-1)
    errors = []
    for output in llm.generate([with_ends(n, n) for n in lengths], params, use_tqdm=False):
        [choice] = output.outputs
        truth = true_logprobs(folder, (*output.prompt_token_ids, *choice.token_ids))[-5:]
        found = [[row[token].logprob for token in range(len(row))] for row in choice.logprobs]
        errors += list(np.abs(found - truth).mean(axis=1))
    assert any(own is not None for own in followed)
    return np.array(errors) / 2.0**-11


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([11], {}),
        rest([35, 1, 14], {}),
        rest([14, 9], {"tensor_parallel_size": 2}),
    ],
    ids=str,
)
def test_the_triton_kernels_past_the_budget(small, lengths, options):
    assert gpu_errors(small, lengths, max_num_batched_tokens=10, **options).max() < 12


def test_older_gpus_past_the_budget(small, old_gpu):
    assert gpu_errors(small, [35, 1, 14], max_num_batched_tokens=10).max() < 12


@pytest.mark.exhaustive
def test_experts_on_the_cpu(small, old_gpu):
    assert gpu_errors(small, [14], n_cpu_moe=2).max() < 12


@pytest.mark.parametrize("options", [{}, rest({"backend": "reference"}), rest(CUDA)], ids=str)
def test_an_fp8_cache_and_a_quantised_table(small, options):
    options = {name: own for name, own in options.items() if name != "max_num_seqs"}
    rounding = {"kv_cache_dtype": "fp8", "quantization": "int8"}
    tokens, found = all_logprobs(small, with_ends(20), 1, **options, **rounding)
    assert np.median(np.abs(found - true_logprobs(small, tuple(tokens), torch.float32))) < 0.08
