"""Five start-up failures that vLLM's users reported, planned with their own flags and GPUs."""

import json
import shlex

import pytest
import torch
import transformers

from benchmarks import full_size
from firstlight import LLM, StartRefused, plan
from firstlight.cli.main import main
from tests.support.checkpoints import add_tokenizer

GIB = 2**30


@pytest.fixture
def planned(capsys):
    def run(*words):
        status = main(["plan", *map(str, words), "--json"])
        verdict = json.loads(capsys.readouterr().out)
        assert status == (0 if verdict["ok"] else 2)
        for rank in verdict["ranks"]:
            parts = ("weights", "kv_cache", "activation", "reserve")
            assert rank["total_bytes"] == sum(rank[f"{part}_bytes"] for part in parts)
            assert rank["total_bytes"] <= rank["budget_bytes"] or not verdict["ok"]
        return verdict

    return run


def weights_gib(verdict):
    return [rank["weights_bytes"] / GIB for rank in verdict["ranks"]]


def codes(verdict):
    return [problem["code"] for problem in verdict["problems"]]


def test_a_desktop_gpu(tmp_path, planned):
    folder = full_size.write_config(tmp_path, full_size.QWEN2_5_7B)
    desktop = ["--gpu", "RTX 3090", "--gpu-memory-used", "1317MiB"]
    theirs = ["--gpu-memory-utilization", 0.9, "--max-model-len", 3272, "--trust-remote-code"]
    verdict = planned(folder, *desktop, *theirs)
    assert verdict["ok"] and weights_gib(verdict) == [pytest.approx(14.25, rel=0.05)]
    assert verdict["ranks"][0]["budget_bytes"] == pytest.approx(0.9 * 23.56 * GIB)

    untuned = planned(folder, *desktop)
    assert untuned["max_model_len"] == 32768
    assert untuned["ranks"][0]["budget_bytes"] == pytest.approx(23.56 * GIB - 1317 * 2**20)
    assert "Not checked: the weight files" in " ".join(untuned["notes"])
    assert planned(folder, "--gpu", "A100 40GB", *theirs)["ok"]

    for gpu, lossiest in [("RTX 4060 Ti 16GB", "int8"), ("RTX 4060 Ti 8GB", "int4")]:
        small = planned(folder, "--gpu", gpu, *theirs)
        assert codes(small) == ["out-of-memory"]
        summaries = " ".join(remedy["summary"] for remedy in small["alternatives"])
        assert f"--quantization {lossiest}" in summaries and "GPUs" in summaries
        for remedy in small["alternatives"]:
            assert planned(remedy["command"], "--gpu", gpu)["ok"]


def test_many_experts(tmp_path, planned):
    folder = full_size.write_config(tmp_path, full_size.DEEPSEEK_V2_AWQ)
    command = (
        f"python3 -m vllm.entrypoints.openai.api_server --model {folder} -tp 4 "
        "--max-model-len 4096 --trust-remote-code"
    )
    by_config = planned(command, "--gpu", "A40")
    assert by_config["ok"] and weights_gib(by_config) == [pytest.approx(30.39, rel=0.05)] * 4

    full_size.write_sparse_shards(folder, full_size.entries(folder))
    by_headers = planned(command.replace(str(folder), str(add_tokenizer(folder))), "--gpu", "A40")
    assert by_headers["ok"] and by_headers["ranks"] == by_config["ranks"]

    two = planned(command, "--gpu", "A40", "--gpus", 2)
    assert codes(two) == ["too-few-gpus"] and two["command"] is None
    assert [remedy["gpus"] for remedy in two["alternatives"]] == [4, None]
    assert "--n-cpu-moe auto" in two["alternatives"][1]["command"]


def test_two_nodes(tmp_path, planned):
    folder = full_size.write_config(tmp_path, full_size.DEEPSEEK_V2)
    flags = (
        "--tensor-parallel-size 16 --dtype half --trust-remote-code --enforce-eager "
        "--enable-chunked-prefill=False --max-model-len 8192"
    )
    gpus = ["--gpu", "V100 32GB", "--gpus", 16]
    verdict = planned(f"vllm serve {folder} {flags}", *gpus)
    assert weights_gib(verdict) == [pytest.approx(28.7, rel=0.05)] * 16
    # Each of 16 ranks would hold the whole latent cache, and its own copy of the projections to it.
    assert codes(verdict) == ["out-of-memory"]
    assert "--tensor-parallel-size 4 --pipeline-parallel-size 4" in verdict["command"]
    fixed = planned(verdict["command"], *gpus)
    assert fixed["ok"] and fixed["max_model_len"] == 8192 and len(fixed["ranks"]) == 16

    wrong_type = planned(folder, *flags.replace("half", "bfloat16").split(), *gpus)
    assert "unsupported-dtype" in codes(wrong_type) and wrong_type["command"] == verdict["command"]
    assert "rounded to float16" in " ".join(planned(folder, "-tp=4", "-pp=4", *gpus)["notes"])


def write_qwen3_vl(folder, experts):
    """Tensors are named and shaped by transformers. `experts` says what becomes of the fused."""
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    values = full_size.QWEN3_VL_30B | ({"quantization_config": fp8} if experts else {})
    full_size.write_config(folder, values)
    config = transformers.Qwen3VLMoeConfig.from_dict(json.loads(json.dumps(full_size.QWEN3_VL_30B)))
    with torch.device("meta"):
        tensors = transformers.Qwen3VLMoeForConditionalGeneration(config).state_dict()
    entries = []
    for name, tensor in tensors.items():
        shape = tuple(tensor.shape)
        if experts and (".experts." in name or name.endswith("_proj.weight")):
            shape = experts(shape) if ".experts." in name else shape
            blocks = (*shape[:-2], shape[-2] // 128, shape[-1] // 128)
            entries += [(name, "F8_E4M3", shape), (f"{name}_scale_inv", "F32", blocks)]
        else:
            entries.append((name, "BF16", shape))
    full_size.write_sparse_shards(folder, entries)
    return add_tokenizer(folder)


EXPORT_FLAGS = shlex.split(
    "--tensor-parallel-size 2 --gpu-memory-utilization 0.85 --max-model-len 8096 --gpu 'A100 40GB'"
)


def test_an_fp8_export_that_kept_one_expert(tmp_path, planned):
    folder = write_qwen3_vl(tmp_path, lambda shape: shape[1:])
    verdict = planned(folder, *EXPORT_FLAGS)
    [problem] = verdict["problems"]
    assert problem["code"] == "missing-experts" and "127 of 128 experts" in problem["message"]
    assert "firstlight export" in problem["fix"] and verdict["command"] is None

    with pytest.raises(StartRefused) as caught:
        LLM(folder, language_model_only=True, max_model_len=64)
    assert caught.value.problems[0] == plan(folder, language_model_only=True).problems[0]


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_an_intact_fp8_export_in_either_axis_order(tmp_path, planned, order):
    folder = write_qwen3_vl(tmp_path, lambda shape: tuple(shape[axis] for axis in order))
    verdict = planned(folder, *EXPORT_FLAGS)
    assert verdict["ok"] and weights_gib(verdict) == [pytest.approx(16, rel=0.05)] * 2


def test_the_bfloat16_merge_fits_those_gpus_in_fp8(tmp_path, planned):
    folder = write_qwen3_vl(tmp_path, None)
    assert planned(folder, *EXPORT_FLAGS, "--quantization", "fp8")["ok"]
    whole, text = (plan(folder, gpu="H200", language_model_only=only) for only in (False, True))
    assert whole.ranks[0].weights_bytes == pytest.approx(2 * 31_070_754_032, rel=0.001)
    vision = whole.ranks[0].weights_bytes - text.ranks[0].weights_bytes
    assert vision == pytest.approx(2 * 538_631_408, rel=0.002)


def test_an_engine_beside_a_trainer(tmp_path, planned):
    command = """
        PYTORCH_CUDA_ALLOC_CONF='expandable_segments:True' \\
        NPROC_PER_NODE=8 \\
        megatron rlhf \\
            --rlhf_type grpo --mcore_model /data/Qwen3-VL-30B-A3B-mcore --tuner_type lora \\
            --tensor_model_parallel_size 2 --max_length 24000 --reward_funcs accuracy format \\
            --use_vllm true --vllm_mode colocate --vllm_tensor_parallel_size 4 \\
            --vllm_gpu_memory_utilization 0.3 --vllm_max_model_len 26000 --sleep_level 2
    """
    unnamed = planned(command, "--gpu", "H100")
    assert codes(unnamed) == ["no-model"] and "--model" in unnamed["problems"][0]["fix"]

    named = [
        command,
        "--gpu",
        "H100",
        "--model",
        full_size.write_config(tmp_path, full_size.QWEN3_VL_30B),
    ]
    for held in ("0", "40GiB"):  # the trainer's memory is not charged to the engine's share
        verdict = planned(*named, "--gpu-memory-used", held)
        assert verdict["ok"] and verdict["max_model_len"] == 26000
        budgets = [rank["budget_bytes"] for rank in verdict["ranks"]]
        assert budgets == [pytest.approx(0.3 * 79.11 * GIB)] * 4

    crowded = planned(*named, "--gpu-memory-used", "64GiB")
    assert codes(crowded) == ["out-of-memory"] and "parallel-size 8" in crowded["command"]
