"""--hf-overrides mean the same, however they or the config spell a field."""

import json

import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from firstlight import LLM, plan
from firstlight.checkpoint import Folder
from firstlight.graph.ops import Attention, RotaryTable
from firstlight.models import build_graph
from firstlight.models.spellings import overridden
from tests.support.checkpoints import copy_checkpoint, edit_json
from tests.support.runs import generate, random_tokens

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
OLD_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 2.0}
THETA = {"rope_theta": 1e6}
FILES = [
    {"rope_parameters": LINEAR | THETA},
    {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 2.0}, **THETA},
    {"rope_parameters": LINEAR, **THETA},
    {"rope_parameters": {"full_attention": LINEAR | THETA}},
]


def graph_of(folder, overrides=None):
    return build_graph(overridden(Folder(folder).config(), overrides or {}))


def rotary(folder, overrides=None):
    [op] = [op for op in graph_of(folder, overrides).opening if isinstance(op, RotaryTable)]
    return op.frequencies, op.scale, op.axes


def assert_rope(found, rope, head_dim=16):
    """As transformers computes it from a config that says so outright."""
    config = transformers.LlamaConfig(head_dim=head_dim, rope_parameters=dict(rope))
    plain = [rope["rope_theta"] ** (-i / head_dim) for i in range(0, head_dim, 2)], 1
    scaled = ROPE_INIT_FUNCTIONS.get(rope["rope_type"])
    frequencies, scale = scaled(config) if scaled else plain
    assert [*found[0], found[1]] == pytest.approx([*map(float, frequencies), scale], rel=1e-5)


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_parameters": YARN}, YARN | THETA),
        ({"rope_scaling": OLD_YARN}, YARN | THETA),
        ({"rope_theta": 5e5}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_parameters": {"rope_theta": 5e5}}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_scaling": YARN, "rope_theta": 5e5}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN | {"rope_theta": 5e5}}, YARN | {"rope_theta": 5e5}),
        ({"rope_scaling": {"factor": 8.0}}, LINEAR | THETA | {"factor": 8.0}),
        ({"rope_scaling": None}, {"rope_type": "default", **THETA}),
        ({"rope_parameters": {"rope_type": "default"}}, {"rope_type": "default", **THETA}),
    ],
)
def test_rope_in_every_spelling(scratch, overrides, meant):
    original = (scratch / "config.json").read_text()
    for spelling in FILES:
        (scratch / "config.json").write_text(original)
        edit_json(scratch / "config.json", **spelling)
        assert_rope(rotary(scratch, overrides), meant)


@pytest.mark.parametrize(
    ("overrides", "sliding", "full"),
    [
        ({}, {}, LINEAR | THETA),
        ({"rope_scaling": YARN}, {}, YARN | THETA),
        ({"rope_scaling": None}, {}, {"rope_type": "default", **THETA}),
        ({"rope_theta": 5e5}, {}, LINEAR | {"rope_theta": 5e5}),
        ({"rope_local_base_freq": 50.0}, {"rope_theta": 50.0}, LINEAR | THETA),
        ({"rope_parameters": {"sliding_attention": YARN}}, YARN, LINEAR | THETA),
    ],
)
def test_an_override_names_one_of_two_ropes(variant, tmp_path, overrides, sliding, full):
    local = {"rope_type": "default", "rope_theta": 2e4}
    new = {"rope_parameters": {"full_attention": LINEAR | THETA, "sliding_attention": local}}
    old = {"rope_parameters": ..., "rope_scaling": LINEAR, "rope_local_base_freq": 2e4, **THETA}
    for name, spelling in (("new", new), ("old", old)):
        folder = copy_checkpoint(variant("gemma3"), tmp_path / name, **spelling)
        _, *ropes = graph_of(folder, overrides).opening
        for op, meant in zip(ropes, (local | sliding, full), strict=True):
            assert_rope((op.frequencies, op.scale), meant, head_dim=24)


def test_every_rank_computes_with_the_override(scratch, tmp_path):
    edit_json(scratch / "config.json", rope_parameters={"rope_type": "default", **THETA})
    edited = copy_checkpoint(scratch, tmp_path / "edited", rope_parameters=YARN | THETA)
    options = {"hf_overrides": {"rope_parameters": YARN}, "distributed_executor_backend": "mp"}
    ours, meant, before = (
        generate(llm, random_tokens(40), prompt_logprobs=0).prompt_logprobs
        for llm in (LLM(scratch, **options), LLM(edited), LLM(scratch))
    )
    assert ours == meant != before


@pytest.mark.parametrize("kind", ["qwen3_vl", "idefics3"])
def test_overrides_reach_a_nested_config(seeing, kind):
    folder = seeing(kind)
    rope = json.loads((folder / "config.json").read_text())["text_config"]["rope_parameters"]
    for overrides in ({"rope_scaling": OLD_YARN}, {"text_config": {"rope_parameters": YARN}}):
        found = rotary(folder, overrides)
        assert_rope(found, YARN | {"rope_theta": rope["rope_theta"]}, 2 * len(found[0]))
        assert found[2] == rotary(folder)[2]
    assert graph_of(folder, {"max_position_embeddings": 77}).max_positions == 77
    assert plan(folder, rope_scaling=LINEAR).ok
    assert not plan(folder, rope_scaling={"rope_type": "unheard-of"}).ok


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "deepseek-v2-lite"])
@pytest.mark.parametrize("key", ["num_experts", "num_local_experts"])
def test_the_number_of_experts_under_any_name(variant, name, key):
    graph = graph_of(variant(name), {key: 7})
    assert {len(weights) for weights in graph.declared if hasattr(weights, "__len__")} == {7}


def test_saved_layer_types_do_not_hide_an_override(variant):
    graph = graph_of(variant("qwen2"), {"max_window_layers": 0})
    assert [op.cache.window for op in graph.ops if isinstance(op, Attention)] == [40, 40]


def test_each_family_has_the_default_theta_of_transformers(variant, seeing, tmp_path):
    for folder in (variant("mixtral"), seeing("qwen3_vl"), variant("llama2")):
        values = json.loads((folder / "config.json").read_text())
        del values.get("text_config", values)["rope_parameters"]["rope_theta"]
        (tmp_path / "config.json").write_text(json.dumps(values))
        theirs = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        found = rotary(tmp_path)
        assert_rope(found, theirs.rope_parameters, 2 * len(found[0]))


def test_a_config_that_says_two_things(scratch):
    edit_json(scratch / "config.json", rope_theta=5e5, rope_parameters=YARN | THETA)
    assert "500000.0 outside" in " ".join(plan(scratch).notes)
    edit_json(scratch / "config.json", rope_scaling=LINEAR)
    assert "rope_scaling wins" in " ".join(plan(scratch).notes)
    assert_rope(rotary(scratch), transformers.AutoConfig.from_pretrained(scratch).rope_parameters)
