"""Graphs, warm-up, sleep and failed allocations, on a simulated GPU."""

import numpy as np
import pytest
import torch

from firstlight import LLM, FirstlightError, SamplingParams
from firstlight.backends.cuda.program import Program
from firstlight.graph import ops
from firstlight.request.request import make_request
from tests.support import oracle, simulated, vision
from tests.support.checkpoints import VARIANTS
from tests.support.matrix import cases
from tests.support.runs import generate, logprobs_of, random_tokens

CUDA = {"backend": "cuda", "dtype": "float16", "max_model_len": 64, "max_num_seqs": 1}


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    simulated.install(monkeypatch)


def backend_of(llm):
    return llm.llm_engine.core.runner.backend


def worst_ratio(llm, folder, length):
    tokens, logprobs = logprobs_of(llm, random_tokens(length), 4)
    return max(oracle.error_ratios(folder, tokens, logprobs, length))


@pytest.mark.parametrize("name", cases(VARIANTS, quick=["gemma3", "qwen3.5"]))
def test_replayed_graphs_match_transformers_before_and_after_sleep(variant, name):
    llm = LLM(variant(name), max_logprobs=-1, max_num_batched_tokens=32, **CUDA)
    # The bound is that of bfloat16, and float16 has 3 more bits.
    assert worst_ratio(llm, variant(name), 44) < 0.25
    llm.sleep(1)
    llm.wake_up()
    assert worst_ratio(llm, variant(name), 5) < 0.25
    device = backend_of(llm)._device
    assert (device.captures, device.replays) == (2, 4)


def planted(monkeypatch, kind, fault):
    run = Program._run

    def faulty(program, op, step):
        run(program, op, step)
        if isinstance(op, kind):
            fault(program, program.rows(op.out, step.rows), step)

    monkeypatch.setattr(Program, "_run", faulty)


def test_a_value_of_the_hosts_is_stale_in_a_replay(tiny, monkeypatch):
    def overwrite_with_first_token(program, out, step):
        table = program._stacks[program._graph.opening[0].table][0].values[0]
        out[0] = table[step.batch.source[0].token_ids[0]]

    llm = LLM(tiny, max_logprobs=-1, **CUDA)
    llm.llm_engine.core.runner.runs_ahead = False
    planted(monkeypatch, ops.Embed, overwrite_with_first_token)
    assert worst_ratio(llm, tiny, 3) > 10
    eager = LLM(tiny, max_logprobs=-1, enforce_eager=True, **CUDA)
    eager.llm_engine.core.runner.runs_ahead = False
    assert worst_ratio(eager, tiny, 3) < 0.25


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda program, out, step: bool(out.any()), "wait for the device"),
        (lambda program, out, step: program._device.upload(np.zeros(1)), "same host memory"),
    ],
)
def test_a_capture_cannot_reach_the_host(tiny, monkeypatch, fault, words):
    planted(monkeypatch, ops.Embed, fault)
    with pytest.raises(FirstlightError, match=words):
        generate(LLM(tiny, **CUDA), [5], max_tokens=2)


@pytest.fixture
def warming(monkeypatch):
    monkeypatch.setattr(simulated.SimulatedDevice, "is_warmed_up", True)


def test_graphs_are_captured_before_the_first_request(tiny, warming):
    llm = LLM(tiny, max_logprobs=-1, **CUDA | {"max_num_seqs": 2, "max_model_len": 8})
    device = backend_of(llm)._device
    assert device.captures == 2
    assert worst_ratio(llm, tiny, 3) < 0.25
    llm.generate([[5], [6]], SamplingParams(max_tokens=1), use_tqdm=False)
    assert (device.captures, device.replays) == (2, 4)


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_warming_up_an_encoder_and_adapters_changes_no_answer(seeing, old_gpu, monkeypatch, kind):
    def answer():
        llm = LLM(seeing(kind), enable_lora=True, **CUDA | {"max_model_len": 256})
        before = backend_of(llm).progress()
        prompt = vision.prompt_with([vision.image(40, 40)])
        return before, generate(llm, prompt, temperature=0, max_tokens=3, logprobs=2).outputs

    idle, expected = answer()
    monkeypatch.setattr(simulated.SimulatedDevice, "is_warmed_up", True)
    busy, found = answer()
    assert found == expected and busy > idle == 0


def run_out_beyond(rows):
    def fault(program, out, step):
        if step.rows > rows:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 336.00 MiB.")

    return fault


def test_a_step_that_would_not_fit_refuses_the_start(tiny, old_gpu, warming, monkeypatch, refused):
    planted(monkeypatch, ops.Embed, run_out_beyond(63))
    assert "336.00 MiB" in refused(tiny, **CUDA)["allocation-refused"]
    assert generate(LLM(tiny, max_num_batched_tokens=63, **CUDA), "a").finished


def test_a_failed_allocation_ends_its_requests_and_not_the_engine(tiny, old_gpu, monkeypatch):
    llm, params = LLM(tiny, **CUDA), {"temperature": 0, "max_tokens": 3, "logprobs": 1}
    engine, prompt = llm.llm_engine.core, random_tokens(50)
    expected = generate(llm, prompt, **params).outputs
    llm.reset_prefix_cache()
    with monkeypatch.context() as patch:
        planted(patch, ops.Embed, run_out_beyond(40))
        for own in (prompt, prompt[:40]):  # the second waits for its turn
            engine.add(make_request(engine.startup, own, SamplingParams(**params)))
        [failed] = engine.step()
        assert failed.failure.code == "allocation-refused"
        later = [update for _ in range(9) if engine.busy for update in engine.step()]
        assert [update.failure for update in later] == [None] * 3
    assert generate(llm, prompt, **params).outputs == expected
    assert engine.cache.pool.free == engine.cache.pool.capacity
