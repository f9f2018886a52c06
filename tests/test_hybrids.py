"""What windows and recurrent states save, in the plan and in a chat."""

import pytest

from benchmarks import full_size
from firstlight import LLM, plan
from firstlight.cli.main import main
from tests.support.runs import generate, random_tokens

GIB, MIB = 2**30, 2**20


def test_gemma_3_27b_has_its_whole_context_on_one_h100(tmp_path):
    folder = full_size.write_config(tmp_path, full_size.GEMMA_3_27B)
    assert plan(folder, gpu="H100").max_model_len == 131_072
    # The ten full layers take 10 GiB. All 62 would take 62.
    for size, fits in ((12.5, True), (10, False)):
        limits = {"max_model_len": 131_072, "kv_cache_memory_bytes": int(size * GIB)}
        assert plan(folder, gpu="H100", **limits).ok == fits


def test_qwen3_5_27b_plans_keys_for_its_full_layers_and_a_state_for_the_rest(tmp_path, capsys):
    folder = full_size.write_config(tmp_path, full_size.QWEN3_5_27B)
    verdict = plan(folder, gpu="H100")
    assert verdict.plan.memory.block_bytes == 32 * 16 * 2 * 4 * 256 * 2
    assert verdict.state_bytes == 48 * (48 * 128 * 128 + 3 * 10_240) * 4
    assert main(["plan", str(folder), "--gpu", "H100"]) == 0
    [line] = [own for own in capsys.readouterr().out.splitlines() if " state " in own[:12]]
    assert f"{verdict.state_bytes / MIB:.2f} MiB a sequence" in line


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_second_turn_recomputes_little_of_the_first_and_changes_no_bit(variant, name):
    llm, cold = LLM(variant(name)), LLM(variant(name), enable_prefix_caching=False)
    params = {"temperature": 0, "ignore_eos": True, "logprobs": 2}
    first = generate(llm, random_tokens(600), max_tokens=330, **params)
    history = first.prompt_token_ids + first.outputs[0].token_ids
    # A template gives the answer back whole, or drops its reasoning and rewrites the prompt's end.
    for kept in (len(history), 597):
        prompt = history[:kept] + random_tokens(20, seed=kept)
        second = generate(llm, prompt, max_tokens=4, **params)
        assert 0 <= kept - second.num_cached_tokens <= 256
        assert second.outputs == generate(cold, prompt, max_tokens=4, **params).outputs
