"""Sleep, and weights that change under a running engine."""

import dataclasses
import gc
import random

import numpy as np
import peft
import psutil
import pytest
import torch

from firstlight import LLM, FirstlightError, LLMEngine, LoRARequest, SamplingParams
from firstlight.worker import worker
from tests.support import quantized, vision
from tests.support.checkpoints import edit_tensors, write_checkpoint
from tests.support.matrix import rest
from tests.support.runs import generate, logprobs_of, random_tokens
from tests.support.training import PARAMS, PROMPTS, answers, held_model, saved

SMALL = {"max_model_len": 128, "max_num_seqs": 4}
CUDA = {"backend": "cuda", "dtype": "float16"}


def code_of(call, *arguments):
    with pytest.raises(FirstlightError) as caught:
        call(*arguments)
    return caught.value.problems[0].code


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama3", {}),
        ("llama-linear-biased", {"quantization": "int4", "tensor_parallel_size": 2}),
        rest("granite-moe", {"quantization": "fp8", "pipeline_parallel_size": 2}),
        rest("qwen2-moe", {"tensor_parallel_size": 3, "enable_expert_parallel": True}),
        ("deepseek-v2-lite", {"quantization": "int8"}),
        ("gemma3", {"quantization": "int8"}),
        ("qwen3.5", {"tensor_parallel_size": 2}),
        ("qwen3-next", {"backend": "reference"}),
        ("mixtral", {"backend": "reference", "quantization": "int4"}),
        ("qwen3.5-moe", CUDA),
        rest("qwen3-moe", CUDA),
        ("deepseek-v2-lite", CUDA | {"quantization": "int4"}),
    ],
    ids=str,
)
def test_an_update_gives_the_bits_of_a_fresh_load(variant, tmp_path, old_gpu, name, options):
    model, llm = held_model(variant(name), seed=1), LLM(variant(name), **SMALL, **options)
    before = answers(llm)
    for level in (1, 2):
        llm.sleep(level)
        llm.wake_up()
        assert answers(llm) == before
    llm.sleep(2)
    llm.wake_up(["weights"])
    for pair in model.named_parameters():
        assert llm.load_weights([pair]) == {pair[0]}
    llm.sleep(1)
    llm.wake_up()
    fresh = LLM(saved(model, variant(name), tmp_path / "new"), **SMALL, **options)
    assert answers(llm) == answers(fresh) != before


def test_a_vision_encoder_and_experts_in_their_publishers_order(seeing, tmp_path):
    folder, prompts = seeing("qwen3_vl_moe"), [vision.prompt_with([vision.image(40, 40)])]
    model, llm = held_model(folder, seed=1), LLM(folder, **SMALL, tensor_parallel_size=2)
    before = answers(llm, prompts)
    llm.load_weights((n, t.mT if "experts" in n else t) for n, t in model.state_dict().items())
    fresh = LLM(saved(model, folder, tmp_path / "new"), **SMALL, tensor_parallel_size=2)
    assert answers(llm, prompts) == answers(fresh, prompts) != before
    assert LLM(folder, **SMALL, language_model_only=True).load_weights(model.state_dict())


def test_square_experts_that_turn_out_to_be_transposed(tmp_path):
    folder = write_checkpoint(tmp_path, "mixtral", intermediate_size=48, num_local_experts=2)
    llm = LLM(folder, **SMALL)
    before, tensors = answers(llm), held_model(folder).state_dict()
    transposed = [(name, tensor.mT) for name, tensor in tensors.items() if "experts" in name]
    llm.load_weights(iter(transposed))
    assert code_of(answers, llm) == "weights-lost"
    llm.load_weights(iter(transposed))
    assert answers(llm) == before


@pytest.mark.parametrize("name", ["gptq-actorder-dense", "ct-w8a8-dense", "fp8-dense"])
def test_floats_for_a_quantised_checkpoint(tmp_path, name):
    folder, _ = quantized.producers_checkpoint(name, tmp_path)
    llm = LLM(folder, **SMALL, max_logprobs=-1, quantize_activations=False)
    _, before = logprobs_of(llm, quantized.TOKENS, 1)
    weight = next(w for w in llm.plan.graph.weights if len(w.parts) == 3)
    [(_, rows)] = llm.plan.binding.sources[weight.parts[0]].read(1024)

    def moved(scale):
        llm.load_weights([(weight.parts[0].name, rows.as_float32() * scale)])
        return quantized.typical_error(logprobs_of(llm, quantized.TOKENS, 1)[1], before)

    assert moved(1) < 0.15 * moved(-1)


@pytest.mark.parametrize("options", [{}, {"pipeline_parallel_size": 2}], ids=str)
def test_no_order_of_calls_gives_gibberish(tiny, options):
    names = ["model.norm.weight", "model.layers.0.self_attn.k_proj.weight"]
    versions = [held_model(tiny, seed).state_dict() for seed in (None, 1)]
    truths = {}
    for state in np.ndindex(2, 2):
        fresh = LLM(tiny, **SMALL)
        fresh.load_weights([(n, versions[v][n]) for n, v in zip(names, state, strict=True)])
        truths[state] = answers(fresh)

    llm, rng, seen = LLM(tiny, **SMALL, **options), random.Random(0), set()
    state, asleep, trained, lost = [0, 0], set(), set(), set()
    for _ in range(1500):
        action, which = rng.choice("112wwwwuuuuggggpr"), rng.randrange(2)
        if action in "12":
            llm.sleep(int(action))
            asleep, lost = {"weights", "kv_cache"}, set(trained) if action == "2" else lost
        elif action == "w":
            tags = rng.choice([None, ["weights"], ["kv_cache"]])
            llm.wake_up(tags)
            asleep = asleep - set(tags or asleep)
        elif action == "p":
            assert llm.reset_prefix_cache()
        elif action == "g" and (asleep or lost):
            seen.add(code := code_of(answers, llm))
            assert code == ("asleep" if asleep else "weights-lost")
        elif action == "g":
            assert answers(llm) == truths[tuple(state)]
            seen.add(tuple(state))
        elif "weights" in asleep:
            assert code_of(llm.load_weights, {names[0]: versions[1][names[0]]}) == "asleep"
        elif action == "r":
            llm.reload_weights()
            state, trained, lost = [0, 0], set(), set()
        else:
            state[which] = rng.randrange(2)
            llm.load_weights([(names[which], versions[state[which]][names[which]])])
            trained, lost = trained | {which}, lost - {which}
        assert llm.is_sleeping() == bool(asleep)
    assert seen == {*truths, "asleep", "weights-lost"}


def test_what_was_not_sent_is_read_again_with_a_notice_or_named(scratch, caplog):
    llm, norm = LLM(scratch, **SMALL), [("model.norm.weight", np.ones(96, "f4"))]
    llm.load_weights(norm)
    expected = answers(llm)
    llm.sleep(2)
    llm.wake_up()
    with pytest.raises(FirstlightError, match=r"no model\.norm\.weight"):
        answers(llm)
    llm.load_weights(norm)
    assert answers(llm) == expected and "Read again from the checkpoint" in caplog.text

    edit_tensors(scratch, lambda tensors: tensors["lm_head.weight"].mul_(2))
    llm.sleep(2)
    llm.wake_up()
    llm.load_weights(norm)
    with pytest.raises(FirstlightError, match="checkpoint has changed"):
        answers(llm)
    llm.collective_rpc("reload_weights")
    assert answers(llm) == answers(LLM(scratch, **SMALL))


def test_a_wrong_update_changes_nothing(tiny, variant):
    llm, good = LLM(tiny, **SMALL), ("model.norm.weight", torch.zeros(96))
    before = answers(llm)
    for wrong, words in [
        (("model.nrom.weight", good[1]), "Did you mean model.norm.weight"),
        (("lm_head.weight", torch.zeros(96, 320)), r"\[320, 96\]"),
        ((good[0], good[1].int()), "in floats"),
        ((good[0], [0.0] * 96), "in floats"),
        (good[0], "pairs"),
    ]:
        with pytest.raises(FirstlightError, match=words):
            llm.load_weights([good, wrong])
    assert code_of(llm.reload_weights, variant("qwen3")) in ("tensor-shape", "missing-tensor")
    assert code_of(llm.reload_weights, "/absent") == "bad-update"
    assert code_of(llm.sleep, 3) == code_of(llm.wake_up, "weights") == "invalid-request"
    assert answers(llm) == before


def test_an_update_that_overflows_stops_generating(tiny):
    llm, name = LLM(tiny, **SMALL, dtype="float16"), "lm_head.weight"
    assert code_of(llm.load_weights, [(name, torch.full((320, 96), 1e6))]) == "weight-overflow"
    assert code_of(answers, llm) == "weights-lost"


def test_too_little_memory_to_wake(tiny, monkeypatch):
    llm, cpu = LLM(tiny, **SMALL), worker.probe_cpu()
    before = answers(llm)
    llm.sleep(2)
    with monkeypatch.context() as patch, pytest.raises(FirstlightError, match="00 KiB free"):
        patch.setattr(worker, "probe_cpu", lambda: dataclasses.replace(cpu, free_bytes=1024))
        llm.wake_up()
    assert llm.is_sleeping()
    llm.wake_up()
    assert answers(llm) == before


def test_a_gpu_that_refuses_half_of_a_wake_keeps_the_trained_weights(tiny, old_gpu):
    llm = LLM(tiny, **SMALL, **CUDA)
    llm.load_weights(held_model(tiny, seed=1).state_dict())
    before, memory = answers(llm), llm.llm_engine.core.runner.backend._memory
    llm.sleep(1)
    [(storage, size)] = memory["kv_cache"][1]._sizes
    memory["kv_cache"][1]._sizes = [(storage, 2**60)]
    assert code_of(llm.wake_up) == "cannot-wake" and llm.is_sleeping()
    assert not any(s.nbytes() for part in memory.values() for own in part for s, _ in own._sizes)
    memory["kv_cache"][1]._sizes = [(storage, size)]
    llm.wake_up()
    assert answers(llm) == before


def test_adapters_are_loaded_again(tiny, tmp_path):
    config = peft.LoraConfig(init_lora_weights=False)
    peft.get_peft_model(held_model(tiny), config).save_pretrained(tmp_path)
    llm, adapter = LLM(tiny, **SMALL, enable_lora=True), LoRARequest("a", 1, tmp_path)
    before = llm.generate(PROMPTS, PARAMS, lora_request=adapter, use_tqdm=False)
    llm.sleep(2)
    llm.wake_up()
    after = llm.generate(PROMPTS, PARAMS, lora_request=adapter, use_tqdm=False)
    assert [o.outputs for o in before] == [o.outputs for o in after] != answers(llm)


@pytest.mark.parametrize("options", [{}, {"pipeline_parallel_size": 2}, CUDA], ids=str)
def test_running_requests_go_on_with_the_new_weights(tiny, old_gpu, options):
    engine, params = (
        LLMEngine(tiny, **SMALL, **options),
        SamplingParams(temperature=0, max_tokens=9),
    )
    for number, prompt in enumerate(PROMPTS):
        engine.add_request(str(number), prompt, params)
    so_far = (
        [o for _ in range(4) for o in engine.step() if o.request_id == "0"][-1].outputs[0].token_ids
    )
    engine.sleep(2)
    assert code_of(engine.step) == "asleep"
    engine.wake_up()
    engine.load_weights(tensors := held_model(tiny, seed=1).state_dict())
    outputs = []
    while engine.has_unfinished_requests():
        outputs += [output for output in engine.step() if output.request_id == "0"]
    fresh = LLM(tiny, **SMALL, **options)
    fresh.load_weights(tensors)
    later = generate(fresh, PROMPTS[0] + so_far, temperature=0, max_tokens=9 - len(so_far))
    assert outputs[-1].outputs[0].token_ids == so_far + later.outputs[0].token_ids


def resident():
    gc.collect()
    return psutil.Process().memory_info().rss


@pytest.mark.parametrize("options", [{}, CUDA], ids=str)
def test_the_memory_really_goes_back(smollm2, old_gpu, options):
    llm = LLM(smollm2, max_model_len=1024, max_num_seqs=1, max_num_batched_tokens=256, **options)
    length = 64 if options else 1000
    generate(llm, random_tokens(length), max_tokens=1)
    memory, awake = llm.plan.memory, resident()
    llm.sleep(2)
    assert awake - resident() > 0.9 * (memory.weights_bytes + length // 32 * memory.block_bytes)


def test_a_hundred_cycles_leak_nothing(tmp_path):
    folder = write_checkpoint(tmp_path / "base", hidden_size=384, intermediate_size=1024)
    models = [held_model(folder, seed) for seed in (1, 2)]
    truths = [answers(LLM(saved(m, folder, tmp_path / str(id(m))), **SMALL)) for m in models]
    llm, process, marks = LLM(folder, **SMALL), psutil.Process(), []
    for cycle in range(110):
        llm.sleep(2)
        if cycle in (10, 109):
            marks.append((resident(), process.num_threads(), process.num_fds()))
        llm.wake_up(["weights"])
        llm.load_weights(models[cycle % 2].named_parameters())
        llm.wake_up(["kv_cache"])
        assert answers(llm) == truths[cycle % 2]
    assert marks[1][0] - marks[0][0] < 2**20 and marks[0][1:] == marks[1][1:]
