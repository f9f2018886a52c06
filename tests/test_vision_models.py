"""Qwen3-VL's language model runs. Its tower is only planned."""

import numpy as np
import pytest
import torch
import transformers

from firstlight import plan
from tests.support.checkpoints import add_tokenizer, edit_tensors, randomize
from tests.support.runs import all_logprobs, random_tokens

TEXT = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]},
}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2}
VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}


@pytest.mark.parametrize(("kind", "more"), [("qwen3_vl", {}), ("qwen3_vl_moe", EXPERTS)])
def test_text_matches_transformers(tmp_path, refused, kind, more):
    config = transformers.AutoConfig.for_model(
        kind, text_config=TEXT | more, vision_config=VISION, tie_word_embeddings=not more
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    model.save_pretrained(tmp_path)
    folder = add_tokenizer(tmp_path)
    options = {"language_model_only": True, "max_model_len": 64}
    tokens, ours = all_logprobs(folder, random_tokens(40), 8, **options)
    with torch.no_grad():
        theirs = model(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1).numpy()
    np.testing.assert_allclose(ours, theirs, atol=2e-4)

    assert "--language-model-only" in refused(folder, max_model_len=64)["not-runnable"]
    assert plan(folder).ok and plan(folder, limit_mm_per_prompt={"image": 0}).runnable
    edit_tensors(folder, lambda tensors: tensors.pop("model.visual.merger.norm.bias"))
    assert [problem.code for problem in plan(folder).problems] == ["missing-tensor"]
