"""What is particular to mixtures of experts and to latent attention."""

import numpy as np
import pytest
import torch
import transformers

from firstlight import LLM
from firstlight.graph.batch import NO_TOKEN, Chunk, Sample
from tests.support.checkpoints import VARIANTS, copy_checkpoint, edit_tensors, write_checkpoint
from tests.support.oracle import error_ratios
from tests.support.runs import all_logprobs, random_tokens

PROMPT = random_tokens(60)
EXPERTS = "model.layers.1.mlp.experts"


def logprobs(folder, **options):
    return all_logprobs(folder, PROMPT, 2, **options)[1]


def transpose(*names):
    return lambda t: t.update(
        {n: t[n].mT.contiguous() for n in t if n.endswith(names) and t[n].ndim == 3}
    )


# Widths at which gate_up is square, down is square, and neither.
@pytest.mark.parametrize("width", [48, 96, 40])
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_fused_experts_in_either_axis_order(tmp_path, width, quantization):
    config = VARIANTS["qwen3-moe"][1] | {"moe_intermediate_size": width}
    expected = logprobs(
        write_checkpoint(tmp_path / "apart", "qwen3_moe", **config), quantization=quantization
    )
    fused = write_checkpoint(tmp_path / "fused", "qwen3_moe", fused=True, **config)
    assert f"{EXPERTS}.gate_up_proj".encode() in (fused / "model.safetensors").read_bytes()
    assert np.array_equal(logprobs(fused, quantization=quantization), expected)
    edit_tensors(fused, transpose("gate_up_proj", "down_proj"))
    assert np.array_equal(logprobs(fused, quantization=quantization), expected)


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "deepseek-v2-lite"])
def test_each_family_as_transformers_holds_it_in_memory(variant, name, tmp_path):
    model_type, config, _ = VARIANTS[name]
    assert np.array_equal(
        logprobs(write_checkpoint(tmp_path, model_type, fused=True, **config)),
        logprobs(variant(name)),
    )


@pytest.mark.parametrize(
    ("damage", "code", "found"),
    [
        (transpose("down_proj"), "tensor-shape", "down_proj [16, 40, 96]"),
        (
            lambda t: t.update({f"{EXPERTS}.down_proj": t[f"{EXPERTS}.down_proj"][0]}),
            "missing-experts",
            "down_proj [96, 40]",
        ),
    ],
)
def test_fused_experts_that_disagree_or_are_too_few_are_refused(
    tmp_path, refused, damage, code, found
):
    folder = write_checkpoint(tmp_path, "qwen3_moe", fused=True, **VARIANTS["qwen3-moe"][1])
    edit_tensors(folder, damage)
    text = refused(folder)[code]
    assert found in text and "down_proj [16, 96, 40]" in text


def test_one_expert_saved_as_a_row_for_each_is_explained(variant, tmp_path, refused):
    folder = copy_checkpoint(variant("qwen3-moe"), tmp_path / "model")
    edit_tensors(folder, lambda t: t.update({n: t[n][0] for n in t if ".experts." in n}))
    assert "15 of 16 experts" in refused(folder).pop("missing-experts")


@pytest.mark.parametrize("expert", [0, 1, 4, 7])
@pytest.mark.parametrize(
    ("code", "damage"),
    [
        ("missing-tensor", lambda t, name: t.pop(name)),
        ("tensor-shape", lambda t, name: t.update({name: t[name][1:]})),
        ("tensor-type", lambda t, name: t.update({name: t[name].to(torch.int16)})),
        ("unexpected-tensor", lambda t, name: t.update({f"{name}_scale": torch.ones(1)})),
    ],
)
def test_one_wrong_expert_is_named_alone(variant, tmp_path, refused, expert, code, damage):
    folder = copy_checkpoint(variant("mixtral"), tmp_path / "model")
    module = f"model.layers.1.block_sparse_moe.experts.{expert}."
    edit_tensors(folder, lambda tensors: damage(tensors, f"{module}w3.weight"))
    [(found, text)] = refused(folder).items()
    assert found == code and module in text and " more" not in text


def test_experts_that_are_wrong_alike_are_all_counted(variant, tmp_path, refused):
    folder = copy_checkpoint(variant("deepseek-v2"), tmp_path / "model")
    edit_tensors(folder, lambda t: [t.pop(f"{EXPERTS}.{e}.up_proj.weight") for e in range(60, 160)])
    assert f"no {EXPERTS}.60.up_proj.weight and 99 more" in refused(folder)["missing-tensor"]


def test_only_the_latent_is_cached(variant):
    plan = LLM(variant("deepseek-v2"), backend="reference").plan
    layers, tokens, latent, rope = 2, 32, 44, 8
    assert plan.memory.block_bytes == layers * tokens * (latent + rope) * 2


def test_the_layer_that_drafts_tokens_is_skipped_by_name(variant, tmp_path):
    folder = copy_checkpoint(
        variant("deepseek-v3"), tmp_path / "model", num_mtp_layers=..., num_nextn_predict_layers=1
    )
    edit_tensors(folder, lambda t: t.update({"model.layers.2.eh_proj.weight": torch.ones(2, 2)}))
    assert "model.layers.2.eh_proj" in " ".join(LLM(folder).plan.notes)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_activations_beyond_float16_are_right_under_dtype_half(variant, tmp_path, backend):
    folder = copy_checkpoint(variant("deepseek-v2"), tmp_path / "model")
    edit_tensors(
        folder, lambda t: [t[n].mul_(1024) for n in t if "up_proj" in n or "down_proj" in n]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (
        model(torch.tensor([PROMPT]), output_hidden_states=True).hidden_states[1].abs().max()
        > 65_504
    )
    assert not model.half()(torch.tensor([PROMPT])).logits.isfinite().all()
    tokens, ours = all_logprobs(folder, PROMPT, 24, dtype="half", backend=backend)
    assert max(error_ratios(folder, tokens, ours, len(PROMPT), "float16")) <= 1


def test_a_nan_in_one_requests_routing_harms_no_other(variant, tmp_path):
    folder = copy_checkpoint(variant("deepseek-v3"), tmp_path / "model")
    edit_tensors(folder, lambda t: t["model.embed_tokens.weight"][1].fill_(torch.nan))
    worker = LLM(folder, quantization="int4").llm_engine.core.runner
    healthy = Chunk(PROMPT[:20], 0, [[0]], [Sample(19, top_logprobs=3)])
    spoilt, beside = worker.step([Chunk([1], 0, [[1]], [Sample(0)]), healthy])
    assert spoilt.token == NO_TOKEN and [beside] == worker.step([healthy])
