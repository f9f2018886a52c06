"""Fitting a model into a budget."""

import random
import shlex
from collections import Counter
from unittest.mock import ANY

import pytest

from firstlight import FirstlightError, StartRefused
from firstlight.engine.engine import Engine
from firstlight.flags.parser import read_engine_flags
from firstlight.request.request import make_request
from firstlight.settings import SamplingParams, Settings
from firstlight.worker import Worker
from tests.support.checkpoints import edit_tensors
from tests.support.matrix import rest
from tests.support.plans import MIB, start


def test_the_cache_is_no_larger_than_the_limits_can_use(tiny):
    assert start(tiny, max_num_seqs=3, max_model_len=100).plan.memory.blocks == 3 * 4
    plan = start(tiny, max_num_seqs=1, kv_cache_memory_bytes="1G").plan
    assert plan.memory.blocks == 1024 // 32 and "need no more" in " ".join(plan.notes)


def test_the_budget_is_what_is_free_or_the_share_that_was_given(tiny):
    def planned(**options):
        return start(tiny, max_num_seqs=10**6, **options).plan

    for options, budget in [
        ({}, 4096 * MIB),
        ({"gpu_memory_utilization": 0.25}, 2048 * MIB),
        ({"gpu_memory_utilization": 0.9}, 4096 * MIB),
    ]:
        memory = planned(**options).memory
        used = memory.total_bytes if options else 4 * memory.cache_bytes
        assert (
            budget - (1 if options else 4) * memory.block_bytes
            < used
            <= budget
            == memory.budget_bytes
        )
    assert "only 4.00 GiB is free" in " ".join(planned(gpu_memory_utilization=0.9).notes)
    sized = planned(gpu_memory_utilization=0.01, kv_cache_memory_bytes="96M")
    assert sized.memory.cache_bytes == 96 * MIB


def test_an_unset_length_is_the_longest_that_fits_and_says_so(tiny):
    block = start(tiny).plan.memory.block_bytes
    plan = start(tiny, kv_cache_memory_bytes=5 * block).plan
    assert plan.memory.max_model_len == 160
    assert "it is 160: the longest that fits" in " ".join(plan.notes)


def test_a_length_that_was_set_is_never_shortened(tiny):
    block = start(tiny).plan.memory.block_bytes
    with pytest.raises(FirstlightError, match="--max-model-len 160 or less"):
        start(tiny, kv_cache_memory_bytes=5 * block, max_model_len=161)


def test_a_sliding_window_needs_less_cache_than_its_context(variant):
    block = start(variant("mistral")).plan.memory.block_bytes
    assert (
        start(variant("mistral"), kv_cache_memory_bytes=5 * block).plan.memory.max_model_len == 1024
    )


def random_options(rng):
    choices = {
        "max_model_len": [2, 700, 1024, 5000],
        "max_num_batched_tokens": [5, 300, 4000],
        "max_num_seqs": [1, 3],
        "gpu_memory_utilization": [0.01, 0.0315, 0.9],
        "kv_cache_memory_bytes": [1000, 200_000, 10**9],
        "dtype": ["float", "half"],
        "quantization": ["int8", "int4", "fp8", "awq"],
        "kv_cache_dtype": ["fp8"],
        "enable_sleep_mode": [True],
    }
    return {name: rng.choice(own) for name, own in choices.items() if rng.random() < 0.3}


def complete_the_advertised_length(startup, free):
    memory, share = startup.plan.memory, startup.plan.settings.gpu_memory_utilization
    engine = Engine(startup, Worker(startup.plan))
    allocated = sum(len(arena.bytes) for arena in engine.runner.backend.arenas.values())
    sized = startup.plan.settings.kv_cache_memory_bytes
    assert allocated + memory.reserve_bytes <= min(free, (1 if sized else share or 1) * 8192 * MIB)
    length = memory.max_model_len
    prompt = [5] * max(1, length - 40)
    engine.add(make_request(startup, prompt, SamplingParams(max_tokens=None, ignore_eos=True)))
    updates = [update for _ in range(length) if engine.busy for update in engine.step()]
    assert len(prompt) + len(updates) == length and updates[-1].finish_reason == "length"


@pytest.mark.parametrize("seeds", [range(48), rest(range(48, 168))], ids=str)
def test_accepted_plans_run_their_full_length_and_so_do_the_commands_of_refusals(variant, seeds):
    seen = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        folder = variant(
            rng.choice(
                ["llama3", "mistral", "qwen2", "qwen2-moe", "deepseek-v2-lite", "gemma3", "qwen3.5"]
            )
        )
        free, options = 256 * MIB + rng.randrange(900_000, 3 * MIB), random_options(rng)
        try:
            startups = [start(folder, free, **options)]
            assert startups[0].plan.settings == Settings.read({"model": folder, **options})
            assert startups[0].plan.memory.max_model_len == options.get("max_model_len", ANY)
            seen["accepted"] += 1
        except StartRefused as error:
            verdict = error.verdict
            commands = [shlex.split(remedy.command)[2:] for remedy in verdict.alternatives]
            given = list(map(read_engine_flags, commands))
            startups = [start(own.pop("model"), free, **own) for own in given]
            seen["remedied" if verdict.command else "hopeless"] += 1
        for startup in startups[:2]:
            complete_the_advertised_length(startup, free)
    assert min(seen["accepted"], seen["remedied"]) > len(seeds) / 6 and seen["hopeless"], seen


def test_a_refusal_that_offers_nothing_had_nothing_to_offer(tiny):
    least = {"quantization": "int4", "kv_cache_dtype": "fp8", "max_model_len": 2}
    needed = start(tiny, **least).plan.fit.least_bytes
    for free, has_command in [(needed + 4096, True), (needed - 4096 * 64, False)]:
        with pytest.raises(StartRefused) as caught:
            start(tiny, free, max_model_len=1000, dtype="float")
        assert bool(caught.value.verdict.command) == has_command


def test_the_least_memory_is_exactly_enough(tiny):
    least = start(tiny, max_model_len=1000).plan.fit.least_bytes
    assert start(tiny, least, max_model_len=1000).plan.memory.total_bytes == least
    with pytest.raises(StartRefused, match="out-of-memory"):
        start(tiny, least - 1, max_model_len=1000)


def test_narrowing_and_inert_options_are_named(tiny):
    notes = " ".join(start(tiny, dtype="half", trust_remote_code=True).plan.notes)
    assert "bfloat16 are rounded to float16" in notes
    assert "--trust-remote-code has no effect" in notes
    assert "rounded" not in " ".join(start(tiny, dtype="float").plan.notes)


def test_independent_problems_are_reported_together(scratch):
    (scratch / "tokenizer.json").unlink()
    edit_tensors(scratch, lambda tensors: tensors.pop("model.norm.weight"))
    with pytest.raises(FirstlightError) as caught:
        start(scratch, free=MIB, max_model_len=5000, cpu_isa="neon")
    assert {problem.code for problem in caught.value.problems} == {
        "missing-file",
        "missing-tensor",
        "context-too-long",
        "unsupported-isa",
        "out-of-memory",
    }
    assert caught.value.verdict.command is None
