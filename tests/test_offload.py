"""Experts on the CPU, and matrices that wait in the host's memory."""

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import full_size
from firstlight import LLM, plan
from tests.support import oracle, simulated
from tests.support.matrix import rest
from tests.support.runs import generate, logprobs_of, random_tokens
from tests.test_cuda_backend import CUDA, error_against_the_cpu

GIB = 2**30


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return full_size.write_config(tmp_path_factory.mktemp("30B"), full_size.QWEN3_30B)


def test_a_30b_mixture_plans_on_one_3090_with_64_gib(mixture):
    machine = {"gpu": "RTX 3090", "gpus": 1, "host_memory": "64GiB"}
    refused = plan(mixture, **machine)
    [offer] = [own for own in refused.alternatives if "--n-cpu-moe" in own.command]
    assert (
        not refused.ok and "quantization" not in offer.command and "host's memory" in offer.summary
    )
    verdict = plan(offer.command, **machine)
    layers = verdict.plan.memory.offload.expert_layers
    assert verdict.ok and verdict.max_model_len >= 32768 and 30 < layers < 40
    assert layers * 1.125 * GIB < verdict.to_json()["host_bytes"][0] < 64 * GIB
    assert "RAM  " in str(verdict) and f"experts of {layers} layers" in str(verdict)
    roomy = {"max_model_len": 32768, "max_num_batched_tokens": 2048}
    assert not plan(mixture, n_cpu_moe=layers - 1, **roomy, **machine).ok


def test_a_small_host_gets_less_or_a_refusal_whose_remedies_fit_it(mixture):
    machine = {"gpu": "RTX 3090", "gpus": 1, "n_cpu_moe": "auto"}
    tight = plan(mixture, host_memory="38GiB", **machine)
    assert tight.ok and tight.max_model_len < 32768 and tight.host_bytes[0] <= 38 * GIB
    refused = plan(mixture, host_memory="32GiB", **machine)
    assert "host's memory" in refused.problems[0].what
    assert plan(refused.command, host_memory="32GiB", **machine).ok


def test_a_host_that_was_not_described_is_offered_last_and_never_promised(mixture):
    verdict = plan(mixture, gpu="RTX 3070", gpus=1)
    assert "--n-cpu-moe" in verdict.alternatives[-1].command and verdict.command is None


def test_nothing_moves_that_need_not(mixture, tiny):
    verdict = plan(mixture, gpu="H200", n_cpu_moe="auto")
    assert verdict.ranks == plan(mixture, gpu="H200").ranks and verdict.host_bytes == []
    assert "--n-cpu-moe has no effect" in " ".join(verdict.notes)
    assert "nothing to offload" in " ".join(plan(tiny, cpu_offload_gb=4).notes)


@pytest.mark.parametrize("config", [full_size.QWEN2_5_7B, full_size.QWEN3_30B])
def test_vllms_flag_frees_about_what_it_says(tmp_path, config):
    folder = full_size.write_config(tmp_path, config)
    whole, less = (plan(f"vllm serve {folder} --cpu-offload-gb {n}", gpu="H100") for n in (0, 10))
    assert (whole.ranks[0].weights_bytes - less.ranks[0].weights_bytes) / GIB == pytest.approx(
        10, 0.03
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5-moe", {"n_cpu_moe": 9}),
        rest("deepseek-v3", {"n_cpu_moe": 1}),
        rest("qwen2-moe", {"cpu_offload_gb": 1}),
        ("llama2", {"cpu_offload_gb": 1e-4}),
    ],
    ids=str,
)
def test_it_matches_transformers_with_graphs_and_across_sleep(variant, monkeypatch, name, options):
    simulated.install(monkeypatch)
    llm = LLM(variant(name), max_logprobs=-1, **CUDA | {"max_num_seqs": 1}, **options)
    backend = llm.llm_engine.core.runner.backend
    assert backend.allocated_bytes() == llm.plan.memory.total_bytes - llm.plan.memory.reserve_bytes
    for level in (2, 1):
        tokens, logprobs = logprobs_of(llm, random_tokens(6, level), 3)
        assert max(oracle.error_ratios(variant(name), tokens, logprobs, 6)) < 0.25
        llm.sleep(level)
        llm.wake_up()
    assert backend._device.replays >= 2 * len(backend._offloaded.stretches)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("granite-moe", {"quantization": "int4", "quantize_activations": False}),
        ("qwen2-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        rest("mixtral", {"tensor_parallel_size": 3}),
        rest("mixtral", {"quantization": "fp8"}),
        rest("deepseek-v2", {"pipeline_parallel_size": 2}),
    ],
    ids=str,
)
def test_quantised_and_split(variant, old_gpu, name, options):
    assert error_against_the_cpu(variant(name), cpu_offload_gb=1, **options) < 12


def test_updates_reach_the_hosts_weights(variant, old_gpu):
    def answer(**options):
        llm = LLM(folder := variant("mixtral"), **CUDA | options)
        stored = load_file(folder / "model.safetensors")
        llm.llm_engine.core.load_weights({n: torch.flip(t, [0]) for n, t in stored.items()})
        return generate(llm, [5, 6], temperature=0, max_tokens=4, logprobs=0).outputs[0]

    ours, expected = answer(cpu_offload_gb=1), answer()
    assert ours.token_ids == expected.token_ids
    assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=0.02)
