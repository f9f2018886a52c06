"""Every family's logprobs, against transformers."""

import json

import numpy as np
import pytest
import torch
import transformers

from firstlight import LLM, SamplingParams, plan
from tests.support.checkpoints import (
    VARIANTS,
    copy_checkpoint,
    edit_tensors,
    write_checkpoint,
    write_multimodal,
)
from tests.support.matrix import ISAS, cases
from tests.support.oracle import error_ratios
from tests.support.runs import all_logprobs, random_tokens

# Long enough to pass the window, a segment of keys and the rope's original length.
PROMPT = random_tokens(280)


def worst_ratio(folder, truth=None, dtype="bfloat16", **options):
    tokens, logprobs = all_logprobs(folder, PROMPT, 24, dtype=dtype, **options)
    return max(error_ratios(truth or folder, tokens, logprobs, len(PROMPT), dtype))


def _is_quick(name, isa, dtype):
    """Each family in the strictest type; and each type on each instruction set."""
    if isa == ISAS[0] and dtype == "float32":
        return True
    return (name, dtype) in [
        ("qwen3-next", "float32"),
        ("gemma3", "bfloat16"),
        ("qwen2", "float16"),
    ]


@pytest.mark.parametrize(
    ("name", "isa", "dtype"),
    cases(VARIANTS, ISAS, ["bfloat16", "float16", "float32"], quick=_is_quick),
)
def test_kernels_match_transformers(variant, name, isa, dtype):
    assert worst_ratio(variant(name), dtype=dtype, cpu_isa=isa) <= 1


@pytest.mark.parametrize(
    ("name", "dtype"),
    cases(
        VARIANTS,
        ["bfloat16", "float32"],
        quick=[("mistral", "bfloat16"), ("deepseek-v3", "float32"), ("qwen3-next", "float32")],
    ),
)
def test_reference_backend_matches_transformers(variant, name, dtype):
    assert (
        worst_ratio(variant(name), dtype=dtype, backend="reference", max_num_batched_tokens=99) <= 1
    )


@pytest.mark.parametrize("name", VARIANTS)
def test_a_slightly_wrong_model_fails_the_comparison(variant, name, tmp_path):
    wrong = copy_checkpoint(variant(name), tmp_path / "wrong", **VARIANTS[name][2])
    assert worst_ratio(wrong, truth=variant(name)) > 1.5


# The others have no rope, or layers that only `layer_types` can describe.
_RESPELT = [n for n in VARIANTS if not n.startswith(("nemotron", "granite4", "lfm2-", "gemma4-s"))]


@pytest.mark.parametrize("name", cases(_RESPELT, quick=["llama3", "qwen2", "gemma3", "qwen3.5"]))
def test_transformers_4_spelling_is_the_same_model(variant, name, tmp_path):
    rope = json.loads((variant(name) / "config.json").read_text())["rope_parameters"]
    local = rope.pop("sliding_attention", None)
    rope = rope.get("full_attention", rope)
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    old = copy_checkpoint(
        variant(name),
        tmp_path / "old",
        **dict.fromkeys(("rope_parameters", "dtype", "layer_types"), ...),
        torch_dtype="bfloat16",
        rope_theta=int(theta),
        rope_local_base_freq=local["rope_theta"] if local else ...,
        full_attention_interval=VARIANTS[name][1].get("full_attention_interval", ...),
        **{key: own for key, own in VARIANTS[name][1].items() if key == "partial_rotary_factor"},
        rope_scaling=None if kind == "default" else {"type": kind, **rope},
    )
    assert np.array_equal(
        all_logprobs(old, PROMPT, 2)[1], all_logprobs(variant(name), PROMPT, 2)[1]
    )


@pytest.mark.parametrize(
    ("kind", "name", "vision"),
    [
        ("gemma3", "gemma3", {"num_hidden_layers": 1, "num_attention_heads": 2}),
        ("qwen3_5", "qwen3.5", {"depth": 1, "num_heads": 2}),
        ("qwen3_5_moe", "qwen3.5-moe", {"depth": 1, "num_heads": 2}),
    ],
)
def test_the_language_half_of_a_model_whose_encoder_does_not_fit_it(tmp_path, kind, name, vision):
    folder = write_multimodal(tmp_path / "stored", kind, VARIANTS[name][1], vision)
    edit_tensors(folder, lambda t: t.update({"mtp.fc.weight": torch.zeros(96, 192)}))
    assert worst_ratio(folder, dtype="float32") <= 1
    notes = " ".join(plan(folder).notes)
    assert "served without images" in notes and "mtp.fc.weight" in notes
    # A trainer may save the names that transformers holds.
    held = write_multimodal(tmp_path / "held", kind, VARIANTS[name][1], vision, fused=True)
    assert worst_ratio(held, truth=folder, dtype="float32") <= 1


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "qwen3-next"])
def test_quantising_at_load_stays_near_transformers(variant, name):
    tokens, logprobs = all_logprobs(variant(name), PROMPT, 4, quantization="int8")
    # Eight bits are about what bfloat16 has.
    assert 0.2 < max(error_ratios(variant(name), tokens, logprobs, len(PROMPT))) < 3


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "hidden_activation", "relu"),
        ("qwen3.5", "output_gate_type", "sigmoid"),
        ("qwen3.5", "linear_num_value_heads", 7),
        ("qwen3.5", "layer_types", ["sliding_attention"] * 3),
        ("qwen3.5", "partial_rotary_factor", 0.1),
        ("llama2", "partial_rotary_factor", 0.5),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(variant, name, key, value):
    [problem] = plan(variant(name), hf_overrides={key: value}).problems
    assert problem.code == "bad-config" and key in str(problem)


def test_rope_scaling_added_by_hand_wins_and_lengthens_the_context(variant, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    folder = copy_checkpoint(variant("qwen3"), tmp_path / "long", rope_scaling=yarn)
    assert LLM(folder).plan.memory.max_model_len == 4096
    spelled_anew = copy_checkpoint(
        variant("qwen3"), tmp_path / "new", rope_parameters=yarn | {"rope_theta": 10_000.0}
    )
    assert worst_ratio(folder, truth=spelled_anew) <= 1


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_shards_of_each_stored_type(tmp_path, stored):
    folder = write_checkpoint(tmp_path, dtype=getattr(torch, stored), shard="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert LLM(folder).plan.binding.dtype == stored
    assert worst_ratio(folder, dtype=stored) <= 1
    assert worst_ratio(folder, dtype="bfloat16") <= 1


def test_a_stored_head_is_used_even_if_the_config_ties_it(tiny, tmp_path):
    folder = copy_checkpoint(tiny, tmp_path / "tied", tie_word_embeddings=True)
    assert worst_ratio(folder, truth=tiny) <= 1


def test_tied_embeddings_may_be_stored_as_the_head(variant, tmp_path):
    folder = copy_checkpoint(variant("llama3"), tmp_path / "head")
    edit_tensors(folder, lambda t: t.update({"lm_head.weight": t.pop("model.embed_tokens.weight")}))
    assert worst_ratio(folder, truth=variant("llama3")) <= 1


@pytest.mark.parametrize("isa", cases(ISAS, quick=ISAS[:1]))
def test_smollm2_matches_transformers(smollm2, isa):
    text = (
        "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote in his log:"
    )
    prompt = transformers.AutoTokenizer.from_pretrained(smollm2).encode(text)
    tokens, logprobs = all_logprobs(smollm2, prompt, 12, cpu_isa=isa)
    assert max(error_ratios(smollm2, tokens, logprobs, len(prompt))) <= 1


def test_smollm2_is_prompted_as_transformers_prompts_it(smollm2):
    messages = [{"role": "user", "content": "What is the capital of France? Héllo 🙂"}]
    [output] = LLM(smollm2).chat(messages, SamplingParams(temperature=0), use_tqdm=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert output.prompt_token_ids == expected
    assert "Paris" in output.outputs[0].text
