"""Sampling: the kernels against the definition, and each parameter as a user sees it."""

import collections
import math
import random

import numpy as np
import pytest
import torch
import transformers

from firstlight import LLM, FirstlightError, SamplingParams
from firstlight.backends.reference.sampler import sample_token
from firstlight.engine.choice import uniform
from firstlight.graph.batch import Chunk, Sample, Sampling
from tests.support.checkpoints import EOS, VOCAB, edit_json, edit_tensors, write_checkpoint
from tests.support.runs import generate, random_tokens
from tests.support.training import held_model

PROMPT = random_tokens(12)


def tokens(llm, **params):
    return generate(llm, PROMPT, **{"temperature": 0, **params}).outputs[0].token_ids


def random_sample(rng, vocab):
    def some(most):
        return rng.sample(range(vocab), rng.choice([0, 0, 1, most]))

    def maybe(neutral, *others):
        return rng.choice([neutral] * len(others) + list(others))

    biased = some(5)
    sampling = Sampling(
        temperature=rng.choice([0, 0.05, 0.7, 1, 30]),
        top_k=maybe(0, 1, 2, 50, vocab - 1),
        top_p=maybe(1.0, 1e-9, 0.3, 0.95),
        min_p=maybe(0.0, 0.02, 0.5, 1.0),
        repetition_penalty=maybe(1.0, 0.5, 1.7),
        frequency_penalty=maybe(0.0, -1.0, 0.8),
        presence_penalty=maybe(0.0, -2.0, 1.5),
        allowed=maybe([], rng.sample(range(vocab), 40)),
        bias_ids=biased,
        bias_values=[rng.uniform(-8, 8) for _ in biased],
    )
    history = {"prompt_ids": some(300), "output_ids": some(200) * 2 + some(9)}
    return Sample(0, sampling, rng.random(), None, rng.choice([0, 1, 20]), some(9), **history)


def test_kernels_sample_what_the_definition_samples(tmp_path, isa):
    vocab = 5003
    folder = write_checkpoint(tmp_path, vocab_size=vocab)
    worker = LLM(folder, cpu_isa=isa).llm_engine.core.runner
    rng = random.Random(0)
    for _ in range(400):
        sample = random_sample(rng, vocab)
        [ours] = worker.step([Chunk([rng.randrange(vocab)], 0, [[0]], [sample])])
        logits = torch.from_numpy(worker.backend.buffers["logits"].view("f4")[:vocab])
        expected = sample_token(logits, sample)
        assert (ours.token, ours.rank, ours.top_ids) == (
            expected.token,
            expected.rank,
            expected.top_ids,
        )
        assert [ours.logprob, *ours.top_logprobs] == pytest.approx(
            [expected.logprob, *expected.top_logprobs], abs=1e-5
        )


def test_frequencies_follow_transformers_own_filters(llm):
    raw = generate(llm, PROMPT, max_tokens=1, logprobs=-1).outputs[0].logprobs[0]
    scores = torch.tensor([[raw[token].logprob for token in range(VOCAB)]])
    for warper in (
        transformers.TemperatureLogitsWarper(0.8),
        transformers.TopKLogitsWarper(30),
        transformers.TopPLogitsWarper(0.8),
    ):
        scores = warper(None, scores)
    expected = scores.softmax(-1)[0].numpy() * 1024

    output = generate(
        llm, PROMPT, n=1024, max_tokens=1, seed=0, temperature=0.8, top_k=30, top_p=0.8
    )
    counts = collections.Counter(choice.token_ids[0] for choice in output.outputs)
    assert set(counts) == set(np.flatnonzero(expected))
    chi_square = sum((count - expected[t]) ** 2 / expected[t] for t, count in counts.items())
    assert chi_square < len(counts) + 4 * math.sqrt(2 * len(counts))


def test_neighbouring_seeds_and_positions_are_unrelated():
    grid = np.array([[uniform(seed, position) for position in range(100)] for seed in range(100)])
    assert len(np.unique(grid)) == grid.size
    assert abs(grid.mean() - 0.5) < 0.02
    for a, b in [(grid[1:], grid[:-1]), (grid[:, 1:], grid[:, :-1])]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.04


def test_a_seed_repeats_and_no_seed_does_not(llm):
    assert tokens(llm, temperature=1, seed=7) == tokens(llm, temperature=1, seed=7)
    assert tokens(llm, temperature=1, seed=7) != tokens(llm, temperature=1, seed=8)
    assert tokens(llm, temperature=1) != tokens(llm, temperature=1)


def test_the_engines_seed_governs_requests_without_one(tiny):
    first, second, other = (tokens(LLM(tiny, seed=seed), temperature=1) for seed in (1, 1, 2))
    assert first == second != other


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}])
def test_the_narrowest_filters_are_greedy(llm, narrow):
    assert tokens(llm, temperature=1, **narrow) == tokens(llm)


def test_repetition_penalty_is_that_of_transformers(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=60, repetition_penalty=1.5)
    llm = LLM(tiny, dtype="float32")
    assert PROMPT + tokens(llm, max_tokens=60, repetition_penalty=1.5) == expected[0].tolist()
    assert tokens(llm, max_tokens=60) != tokens(llm, max_tokens=60, repetition_penalty=1.5)


def test_frequency_grows_with_each_use_and_presence_does_not(llm):
    pair = {"allowed_token_ids": [PROMPT[0], 5], "logit_bias": {PROMPT[0]: 12}, "max_tokens": 30}
    assert set(tokens(llm, presence_penalty=2, **pair)) == {PROMPT[0]}
    assert set(tokens(llm, frequency_penalty=2, **pair)) == {PROMPT[0], 5}


@pytest.mark.parametrize(
    "extreme",
    [{"temperature": 1e200}, {"repetition_penalty": 1e-200}, {"logit_bias": {5: 1e200, 6: -1e200}}],
)
def test_extreme_values_still_respect_the_allowed_tokens(llm, extreme):
    sampled = tokens(llm, **{"temperature": 1, "allowed_token_ids": [5, 6, 7], **extreme})
    assert len(sampled) == 16 and set(sampled) <= {5, 6, 7}


def test_end_of_sequence_min_tokens_and_ignore_eos(llm):
    eager = {"logit_bias": {EOS: 100}, "max_tokens": 8}
    [choice] = generate(llm, PROMPT, **eager).outputs
    assert (choice.token_ids, choice.text, choice.finish_reason, choice.stop_reason) == (
        [EOS],
        "",
        "stop",
        None,
    )
    assert tokens(llm, min_tokens=3, **eager).index(EOS) == 3
    assert tokens(llm, ignore_eos=True, **eager) == [EOS] * 8
    assert (
        generate(llm, PROMPT, ignore_eos=True, skip_special_tokens=False, **eager).outputs[0].text
        == "</s>" * 8
    )


def test_stop_token_ids_and_stop_strings(llm):
    [a] = llm.get_tokenizer().encode("a")
    only_a = {"allowed_token_ids": [a]}
    for params, text, count, reason in [
        ({"stop_token_ids": [a]}, "", 1, a),
        ({"stop_token_ids": [a], "include_stop_str_in_output": True}, "a", 1, a),
        ({"stop": "aaa"}, "", 3, "aaa"),
        ({"stop": ["b", "aaa"], "include_stop_str_in_output": True}, "aaa", 3, "aaa"),
        ({"stop": "aa", "min_tokens": 5}, "aaaa", 6, "aa"),
        ({"stop": "aab"}, "a" * 16, 16, None),
    ]:
        [choice] = generate(llm, PROMPT, **only_a, **params).outputs
        assert (choice.text, len(choice.token_ids), choice.stop_reason) == (text, count, reason)
        assert choice.finish_reason == ("length" if reason is None else "stop")


def test_logprobs_are_raw_and_list_the_sampled_token_first(llm):
    everything = generate(llm, PROMPT, max_tokens=1, logprobs=-1).outputs[0].logprobs[0]
    ranked = sorted(everything, key=lambda token: -everything[token].logprob)
    forced = {"temperature": 0.1, "logit_bias": {ranked[9]: 100}}
    [choice] = generate(llm, PROMPT, max_tokens=1, logprobs=2, **forced).outputs
    assert [(t, e.rank) for t, e in choice.logprobs[0].items()] == [
        (ranked[9], 10),
        (ranked[0], 1),
        (ranked[1], 2),
    ]
    assert choice.cumulative_logprob == everything[ranked[9]].logprob


def test_generation_config_gives_defaults_and_end_tokens(scratch):
    edit_json(scratch / "generation_config.json", top_k=1, max_new_tokens=5, eos_token_id=[EOS, 9])
    llm = LLM(scratch)
    assert llm.generate([PROMPT], use_tqdm=False)[0].outputs[0].token_ids == tokens(
        llm, max_tokens=5
    )
    assert tokens(llm, logit_bias={9: 100}) == [9]
    assert LLM(scratch, generation_config="vllm").get_default_sampling_params() == SamplingParams()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_non_finite_logits_fail_only_their_request(scratch, backend):
    edit_tensors(scratch, lambda t: t["model.embed_tokens.weight"][7].fill_(torch.nan))
    llm = LLM(scratch, backend=backend)
    healthy = random_tokens(40, seed=3)
    assert 7 not in healthy
    expected = generate(LLM(scratch, backend=backend), healthy, temperature=0, max_tokens=3).outputs
    with pytest.raises(FirstlightError, match="not a number"):
        generate(llm, [*healthy[:33], 7])
    assert generate(llm, healthy, temperature=0, max_tokens=3).outputs == expected


@pytest.mark.parametrize(
    "bad",
    [
        {"n": 0},
        {"n": True},
        {"temperature": -1},
        {"temperature": math.nan},
        {"top_p": 0},
        {"top_k": 1.5},
        {"min_p": 2},
        {"presence_penalty": 3},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"seed": 2**64},
        {"stop": [""]},
        {"stop": 5},
        {"logit_bias": {1: math.inf}},
        {"logit_bias": {VOCAB: 1}},
        {"allowed_token_ids": []},
        {"allowed_token_ids": [-1]},
        {"stop_token_ids": [VOCAB]},
        {"min_tokens": 1, "allowed_token_ids": [EOS]},
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_by_name(llm, bad):
    with pytest.raises(FirstlightError, match=f"Invalid {next(iter(bad))}"):
        generate(llm, PROMPT, **bad)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits", "raw_logits"])
def test_logprobs_modes_against_the_processors_of_transformers(tiny, mode, backend):
    llm = LLM(
        tiny,
        logprobs_mode=mode,
        backend=backend,
        dtype="float32",
        max_model_len=64,
        max_logprobs=-1,
    )
    prompt, model = torch.tensor([[5, 6, 7, 8]]), held_model(tiny).float()
    raw = model(prompt).logits[0].detach()
    penalty = transformers.RepetitionPenaltyLogitsProcessor(1.5)
    warm = transformers.TemperatureLogitsWarper(0.7)
    filters = [transformers.TopKLogitsWarper(30), transformers.TopPLogitsWarper(0.9)]
    for params, steps in [
        ({"temperature": 0, "top_k": 3, "repetition_penalty": 1.5}, [penalty]),
        ({"temperature": 0.7}, [warm]),
        ({"temperature": 0.7, "min_p": 0.2}, [warm, transformers.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "repetition_penalty": 1.5},
            [penalty, warm, *filters],
        ),
    ]:
        output = generate(
            llm, prompt[0].tolist(), max_tokens=1, logprobs=-1, prompt_logprobs=0, **params
        )
        processors = transformers.LogitsProcessorList(steps if "processed" in mode else [])
        expected = processors(prompt, raw[-1:].clone())[0]
        expected = expected.log_softmax(0) if "logprobs" in mode else expected
        [entries] = output.outputs[0].logprobs
        assert [entries[token].logprob for token in range(320)] == pytest.approx(
            expected.tolist(), abs=1e-4
        )
        assert output.prompt_logprobs[1][6].logprob == pytest.approx(
            float(raw[0].log_softmax(0)[6]), abs=1e-4
        )
