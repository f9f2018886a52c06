"""The `LLM` class."""

import numpy as np
import pytest
import torch

from firstlight import LLM, FirstlightError, SamplingParams
from tests.support.runs import generate, random_tokens

GREEDY = SamplingParams(temperature=0, ignore_eos=True)


def test_every_form_of_a_prompt_gives_the_same_answer(llm):
    ids = llm.get_tokenizer().encode("the lazy dog")
    forms = ["the lazy dog", {"prompt": "the lazy dog"}, ids, {"prompt_token_ids": np.array(ids)}]
    singly = [llm.generate(form, GREEDY, use_tqdm=False)[0] for form in forms]
    outputs = singly + llm.generate(forms, GREEDY, use_tqdm=False)
    assert all(
        o.finished and o.prompt_token_ids == ids and o.outputs == singly[0].outputs for o in outputs
    )
    assert len({output.request_id for output in outputs}) == 8
    assert llm.generate([]) == []


def test_results_keep_the_order_of_their_prompts(llm):
    params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (9, 1, 5)]
    outputs = llm.generate(["a", "b", "c"], params, use_tqdm=False)
    assert [(o.prompt, len(o.outputs[0].token_ids)) for o in outputs] == [
        ("a", 9),
        ("b", 1),
        ("c", 5),
    ]


def test_chat_takes_one_conversation_or_several(llm):
    a, b = ([{"role": "user", "content": text}] for text in "ab")
    both = llm.chat([a, b], GREEDY, use_tqdm=False)
    assert [o.outputs for o in both] == [
        llm.chat(c, GREEDY, use_tqdm=False)[0].outputs for c in (a, b)
    ]


def test_the_end_of_the_context(llm):
    [choice] = generate(llm, random_tokens(250), max_tokens=100, ignore_eos=True).outputs
    assert (len(choice.token_ids), choice.finish_reason) == (6, "length")
    with pytest.raises(FirstlightError, match="256 tokens"):
        generate(llm, random_tokens(256))


@pytest.mark.parametrize(
    "bad", ["", [1.5], [True], None, {"prompt": "a", "prompt_embeds": [1]}, "\ud800"], ids=ascii
)
def test_a_bad_prompt_is_refused_before_any_other_runs(llm, bad):
    with pytest.raises(FirstlightError, match="Invalid prompt"):
        llm.generate(["fine", bad], use_tqdm=False)
    assert not llm.llm_engine.core.busy


def test_an_interrupt_leaves_nothing_behind(tiny, llm, monkeypatch):
    def interrupt(chunks):
        raise KeyboardInterrupt

    interrupted, prompt = LLM(tiny), random_tokens(100)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(interrupted.llm_engine.core.runner, "step", interrupt)
        generate(interrupted, prompt)
    assert generate(interrupted, prompt, seed=1).outputs == generate(llm, prompt, seed=1).outputs
    pool = interrupted.llm_engine.core.scheduler.cache.pool
    assert pool.free == pool.capacity


def test_the_plan_and_progress_go_to_standard_error(tiny, capsys):
    LLM(tiny).generate(["a", "b"], GREEDY)
    printed = capsys.readouterr()
    assert printed.out == "" and "It will start" in printed.err and "2/2" in printed.err


def test_options_are_checked_as_on_the_command_line(tiny, refused):
    assert LLM(tiny, dtype=torch.float16).plan.binding.dtype == "float16"
    problems = refused(tiny, max_model_length=5, dtype="int3")
    assert "Did you mean max_model_len?" in problems["unknown-option"]
    assert "int3" in problems["bad-option"]
    assert "firstlight serve" in refused(tiny, port=8000)["bad-option"]
