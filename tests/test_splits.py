"""A model that is split gives what it gives whole."""

import gc
import os
import random
import threading

import numpy as np
import psutil
import pytest

from firstlight import LLM, SamplingParams
from firstlight.checkpoint import locate
from firstlight.graph.batch import Chunk, Sample
from firstlight.hardware.topology import divide_cores
from firstlight.planner.assignment import Assignment
from firstlight.planner.memory import blocks_to_run
from tests.support import quantized
from tests.support.checkpoints import VARIANTS, edit_tensors
from tests.support.matrix import cases, rest
from tests.support.runs import (
    all_logprobs,
    answers_by_situation,
    generate,
    logprobs_of,
    random_tokens,
)
from tests.support.servers import client_of, eventually, ranks_of, serving

# Sums are added in another order, in float32. A wrong share would be out by tenths.
ROUNDING = 2e-4
EXACT = {"dtype": "float32", "quantize_activations": False, "max_model_len": 128}
SPLITS = [(3, 1), (2, 2), (2, 1), (4, 1), (1, 2), (1, 3)]
KINDS = ["llama3", "qwen2-moe", "deepseek-v2", "gemma3", "qwen3.5-moe"]


def split(tensor=1, pipeline=1, **options):
    return {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline, **options}


def check(folder, how, tolerance=ROUNDING, vocab=320, **options):
    options, prompt = EXACT | options, random_tokens(40, vocab=vocab)
    tokens, whole = all_logprobs(folder, prompt, 4, **options)
    llm = LLM(folder, max_logprobs=-1, **options, **how)
    ours, logprobs = logprobs_of(llm, prompt, 4)
    assert ours == tokens and np.abs(logprobs - whole).max() <= tolerance * (
        how["tensor_parallel_size"] > 1
    )
    if options.get("backend") != "reference":
        planned = [rank.total_bytes - rank.reserve_bytes for rank in llm.plan.fit.ranks]
        assert llm.llm_engine.core.runner.allocated_bytes == planned


@pytest.mark.parametrize(
    ("name", "ranks"),
    cases(KINDS, SPLITS, quick=lambda _, ranks: ranks == (2, 2))
    + [rest(name, (2, 2)) for name in VARIANTS if name not in KINDS],
    ids=str,
)
def test_each_kind_of_layer(variant, name, ranks):
    check(variant(name), split(*ranks))


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("llama-linear-biased", split(7)),
        rest("mistral", split(3, 2)),
        rest("qwen3", split(4)),
        rest("granite-moe", split(2)),
        ("qwen2-moe", split(3, enable_expert_parallel=True)),
        ("deepseek-v3", split(2, 2, enable_expert_parallel=True)),
        rest("mixtral", split(9, enable_expert_parallel=True)),
        rest("gemma3", split(7)),
        ("qwen3.5", split(2, 3)),
        ("qwen3-next", split(4, enable_expert_parallel=True)),
        ("llama2", split(1, distributed_executor_backend="mp")),
    ],
    ids=str,
)
def test_uneven_and_empty_shares(variant, name, how):
    check(variant(name), how)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        rest("llama-linear-biased", split(3, 2)),
        rest("deepseek-v2", split(2, enable_expert_parallel=True)),
        rest("gemma3", split(2)),
        ("qwen3.5", split(2)),
    ],
    ids=str,
)
def test_the_reference_backend(variant, name, how):
    check(variant(name), how, backend="reference")


@pytest.mark.parametrize("name", cases(quantized.NAMES, quick=quantized.NAMES[::5]))
def test_every_stored_format(tmp_path, name):
    index = quantized.NAMES.index(name)
    check(
        quantized.producers_checkpoint(name, tmp_path)[0],
        split(2 + index % 3, 1 + (index % 7 == 0)),
        vocab=64,
    )


@pytest.mark.parametrize(
    ("quantization", "ranks"),
    cases(["int4", "int8"], SPLITS, quick=[("int4", (3, 1)), ("int8", (2, 2))]),
    ids=str,
)
def test_quantised_at_load(variant, quantization, ranks):
    check(variant("qwen2-moe"), split(*ranks), quantization=quantization)


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_hybrids_quantised_at_load(variant, name):
    check(variant(name), split(2), quantization="int4")


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_block_fp8_experts_of_width_384(tmp_path, order):
    check(quantized.fused_fp8_experts(tmp_path, order)[0], split(2))


@pytest.mark.exhaustive
def test_smollm2_with_three_key_heads_on_two_ranks(smollm2):
    check(smollm2, split(2), tolerance=2e-3)


def test_a_rank_is_handed_only_its_own_slice(variant):
    plan = LLM(variant("llama2"), **split(2)).plan
    for rank in range(2):
        own = Assignment.of(plan, rank).rank_plan(locate(str(variant("llama2")), None))
        sources = own.binding.sources
        read = sum(rows.values.size for source in sources.values() for _, rows in source.read(8))
        assert read == pytest.approx(250_848 / 2, rel=0.01)
        assert all(
            t.window
            for p, s in sources.items()
            if p.region and p.region.axis
            for t in s.tensors.values()
        )


@pytest.mark.parametrize("how", [split(2), rest(split(1, 3))], ids=str)
def test_bits_depend_on_nothing_but_the_split(variant, how):
    first, *others = answers_by_situation(variant("qwen3-moe"), **how).values()
    assert all(other == first for other in others)


def test_a_pipeline_under_pressure_gives_the_unsplit_answers(variant):
    rng = random.Random(0)
    prompts = [random_tokens(rng.randint(1, 150), seed % 5) for seed in range(40)]
    params = [
        SamplingParams(
            seed=n,
            max_tokens=rng.randint(1, 60),
            n=1 + n % 2,
            prompt_logprobs=rng.choice([None, 1]),
        )
        for n in range(40)
    ]
    whole = LLM(variant("qwen2"))
    cache = (blocks_to_run(256, whole.plan.graph.windows, 150) + 4) * whole.plan.memory.block_bytes
    llm = LLM(
        variant("qwen2"),
        kv_cache_memory_bytes=cache,
        max_model_len=256,
        max_num_batched_tokens=50,
        **split(1, 3),
    )
    engine, most = llm.llm_engine.core, []
    start = engine.runner.start
    engine.runner.start = lambda chunks: most.append(len(engine._under_way)) or start(chunks)
    ours, theirs = (
        [(o.prompt_logprobs, o.outputs) for o in m.generate(prompts, params, use_tqdm=False)]
        for m in (llm, whole)
    )
    engine.close()  # the wrapper above keeps it alive
    assert ours == theirs and engine.scheduler.preemptions > 5
    assert most.count(2) > len(most) / 4  # three steps were under way at once
    assert engine.scheduler.cache.pool.free == engine.scheduler.cache.pool.capacity


def test_embeddings_reach_the_ranks(tiny):
    rows = np.random.default_rng(0).normal(size=(3, 96)).astype("f4")
    chunk = Chunk(
        [5] * 6, 0, [[0]], [Sample(5, top_logprobs=4)], [[0, 1, 1, 1, 2, 3]] * 3, [(1, rows)]
    )
    llms = [LLM(tiny, **EXACT, **how) for how in ({}, split(2, 2))]
    [whole], [region] = (llm.llm_engine.core.runner.start([chunk])() for llm in llms)
    assert region.top_ids == whole.top_ids and region.logprob == pytest.approx(
        whole.logprob, abs=ROUNDING
    )


def test_many_experts_in_awq_as_it_was_reported(tmp_path):
    folder = quantized.awq_deepseek_of_160_experts(tmp_path)
    expected = generate(LLM(folder), "the fox", temperature=0).outputs[0].text
    with serving(folder, "-tp", 4, "--max-model-len", 4096, "--trust-remote-code") as server:
        reply = client_of(server.url).completions.create(
            model=str(folder), prompt="the fox", temperature=0
        )
        assert reply.choices[0].text == expected and len(ranks_of(server.process.pid)) == 4
    check(folder, split(4))


def test_two_engines_share_a_machine_and_leave_nothing_behind(tiny):
    gc.collect()
    made, before = [], (set(os.listdir("/dev/shm")), psutil.Process().num_fds())
    # The thread that starts an engine may end before it does.
    threads = [
        threading.Thread(target=lambda: made.append(LLM(tiny, **split(2)))) for _ in range(2)
    ]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert generate(made[0], "a", seed=1).outputs == generate(made[1], "a", seed=1).outputs
    assert len(ranks_of()) == 4 and set(os.listdir("/dev/shm")) == before[0]
    assert not any(
        rank.net_connections("inet") or "torch" in str(rank.memory_maps()) for rank in ranks_of()
    )
    made.clear()
    assert ranks_of() == []
    eventually(lambda: psutil.Process().num_fds() <= before[1])


def test_a_rank_that_cannot_load_is_named(scratch, refused):
    edit_tensors(scratch, lambda t: t["lm_head.weight"][-1, :2].fill_(1e6))
    assert "at rank 1 on" in refused(scratch, dtype="half", **split(2))["weight-overflow"]
    gc.collect()
    assert ranks_of() == []


@pytest.mark.parametrize(
    ("nodes", "ranks", "expected"),
    [
        ("aabb", 2, [[0, 10, 1, 11], [2, 12, 3, 13]]),
        ("aaabbbb", 2, [[0, 10, 1, 11, 2, 12], [3, 13, 4, 14, 5, 15, 6, 16]]),
        ("aabb", 3, [[0, 10], [1, 11], [2, 12, 3, 13]]),
        ("a", 2, [[], []]),
    ],
)
def test_ranks_get_whole_cores_on_one_numa_node(nodes, ranks, expected):
    assert divide_cores([(node, [i, 10 + i]) for i, node in enumerate(nodes)], ranks) == expected
