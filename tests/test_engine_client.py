"""What front ends hand an engine, and what they get back, could cross to another process."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from firstlight import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from firstlight.conversation.chat import Conversation, Turn
from firstlight.conversation.prompt import Prompt
from firstlight.request import wire
from tests.support import vision


def run(client, request):
    client.add(request)
    updates = []
    while client.busy:
        updates += client.step()
    return [(u.index, u.token, u.text, u.logprobs, u.finish_reason) for u in updates]


@pytest.fixture
def adapter(tmp_path):
    rng, width = np.random.default_rng(0), vision.TEXT["hidden_size"]
    name = "base_model.model.model.language_model.layers.0.mlp.up_proj.lora_{}.weight"
    shapes = {"A": (4, width), "B": (vision.TEXT["intermediate_size"], 4)}
    tensors = {name.format(k): rng.normal(size=v).astype("f4") for k, v in shapes.items()}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["up_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("tuned", 1, tmp_path)


def test_a_request_crosses_to_a_replica_as_bytes(seeing, adapter):
    here, there = (
        LLM(seeing("qwen3_vl"), max_model_len=200, enable_lora=True).llm_engine.client
        for _ in range(2)
    )
    image = vision.part(vision.file_of(vision.image(40, 24)))
    chat = Conversation(
        messages=[*vision.asking(image), {"role": "assistant", "content": "It is "}],
        adapter=adapter,
        add_generation_prompt=False,
        continue_final_message=True,
        cache_salt="salt",
    )
    params = SamplingParams(
        n=2,
        seed=2**64 - 1,
        top_k=10**30,
        temperature=np.float32(0.5),
        logprobs=2,
        logit_bias={np.int64(70): 1.5},
        bad_words=["a"],
        stop_token_ids={3, 4},
        structured_outputs=StructuredOutputsParams(regex="It is [a-z]{6}"),
    )
    request = Turn(here.startup, chat, params).request
    arrived = wire.decode(wire.encode(request), there.startup)
    assert (arrived.prompt, arrived.salt) == (request.prompt, request.salt)
    assert arrived.lora_request.path == adapter.path
    answer = run(there, arrived)
    assert answer == run(here, request)
    assert re.fullmatch("[a-z]{6}", "".join(text for index, _, text, *_ in answer if index == 0))
    # Each part matters to the answer, so none can have been lost unnoticed.
    for lost in ({"adapter": None}, {"multimodal": None}):
        assert run(here, replace(request, salt=repr(lost).encode(), **lost)) != answer


def test_figures_are_a_snapshot(tiny):
    client = LLM(tiny, max_model_len=64, max_num_seqs=2).llm_engine.client
    params = SamplingParams(n=3, max_tokens=2, ignore_eos=True)
    client.add(Prompt([5, 6, 7]).request(client.startup, params, None))
    client.step()
    during = client.figures()
    while client.busy:
        client.step()
    after = client.figures()
    assert during.load[:2] == (2, 1) and 0 < during.cache_usage <= 1
    assert after.load[:2] == (0, 0) and after.cache_usage == 0
    for figures, tokens, ended in ((during, 2, 0), (after, 6, 3)):
        assert (figures.stats.generation_tokens, figures.stats.finished["length"]) == (
            tokens,
            ended,
        )
        assert sum(figures.stats.whole.counts) == ended
