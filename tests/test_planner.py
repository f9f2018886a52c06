"""Fitting a model into a budget."""

import random
import re

import pytest

from firstlight import FirstlightError
from firstlight.engine.engine import Engine
from firstlight.engine.request import make_request
from firstlight.planner.report import describe
from firstlight.settings import SamplingParams
from firstlight.worker import Worker
from tests.support.plans import MIB, start


def test_the_cache_is_no_larger_than_the_limits_can_use(tiny):
    assert start(tiny, max_num_seqs=3, max_model_len=100).plan.memory.blocks == 3 * 4
    plan = start(tiny, max_num_seqs=1, kv_cache_memory_bytes="1G").plan
    assert plan.memory.blocks == 1024 // 32 and "need no more" in " ".join(plan.notes)


def test_the_budget_is_what_is_free_or_the_share_that_was_given(tiny):
    def memory(**options):
        return start(tiny, max_num_seqs=10**6, **options).plan.memory

    for options, budget in [
        ({}, 4096 * MIB),
        ({"gpu_memory_utilization": 0.25}, 2048 * MIB),
        ({"gpu_memory_utilization": 0.9}, 4096 * MIB),
    ]:
        assert budget - memory(**options).block_bytes < memory(**options).total_bytes <= budget
    assert "only 4.00 GiB is free" in " ".join(memory(gpu_memory_utilization=0.9).notes)
    sized = memory(gpu_memory_utilization=0.01, kv_cache_memory_bytes="96M")
    assert sized.cache_bytes == 96 * MIB


def test_an_unset_length_is_the_longest_that_fits_and_says_so(tiny):
    block = start(tiny).plan.memory.block_bytes
    plan = start(tiny, kv_cache_memory_bytes=5 * block).plan
    assert plan.memory.max_model_len == 160
    assert "it is 160: the longest that fits" in describe(plan)


def test_a_length_that_was_set_is_never_shortened(tiny):
    block = start(tiny).plan.memory.block_bytes
    with pytest.raises(FirstlightError, match="--max-model-len 160 or less"):
        start(tiny, kv_cache_memory_bytes=5 * block, max_model_len=161)


def test_a_sliding_window_needs_less_cache_than_its_context(variant):
    block = start(variant("mistral")).plan.memory.block_bytes
    assert (
        start(variant("mistral"), kv_cache_memory_bytes=5 * block).plan.memory.max_model_len == 1024
    )


@pytest.mark.parametrize("seed", range(30))
def test_an_accepted_plan_runs_its_full_length_and_a_suggested_length_is_accepted(variant, seed):
    rng = random.Random(seed)
    folder = variant(rng.choice(["llama2", "mistral", "qwen2"]))
    free = 256 * MIB + rng.randrange(800_000, 3 * MIB)
    options = {
        "max_model_len": rng.choice([None, None, 2, 700, 1024]),
        "max_num_batched_tokens": rng.choice([None, None, 5, 300]),
        "max_num_seqs": rng.choice([1, 256]),
    }
    try:
        startup = start(folder, free, **options)
    except FirstlightError as error:
        assert [problem.code for problem in error.problems] == ["out-of-memory"]
        suggested = re.search(r"--max-model-len (\d+)", error.problems[0].fix)
        fixed = {"max_model_len": suggested[1]} if suggested else {}
        startup = start(folder, free if suggested else 300 * MIB, **options | fixed)
    else:
        assert startup.plan.memory.total_bytes <= free
    length = startup.plan.memory.max_model_len
    engine = Engine(startup, Worker(startup.plan))
    prompt = [5] * max(1, length - 40)
    engine.add(make_request(startup, prompt, SamplingParams(max_tokens=None, ignore_eos=True)))
    updates = [update for _ in range(length) if engine.busy for update in engine.step()]
    assert len(prompt) + len(updates) == length and updates[-1].finish_reason == "length"


def test_narrowing_and_inert_options_are_named(tiny):
    notes = " ".join(start(tiny, dtype="half", trust_remote_code=True).plan.notes)
    assert "bfloat16 are rounded to float16" in notes
    assert "--trust-remote-code has no effect" in notes
    assert "rounded" not in " ".join(start(tiny, dtype="float").plan.notes)


def test_independent_problems_are_reported_together(scratch):
    (scratch / "tokenizer.json").unlink()
    with pytest.raises(FirstlightError) as caught:
        start(scratch, max_model_len=5000, cpu_isa="neon")
    codes = {problem.code for problem in caught.value.problems}
    assert codes == {"missing-file", "context-too-long", "unsupported-isa"}
