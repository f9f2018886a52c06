"""Qwen2-MoE and Qwen3-MoE. The first also has a shared expert, behind a gate of its own."""

from __future__ import annotations

from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Block, layer_count
from firstlight.models.mixture import GatedExpert, Mixture, expert_count
from firstlight.models.mlp import Mlp
from firstlight.models.qwen import DEFAULTS, qwen3_attention, qwen_decoder
from firstlight.models.rope import USUAL_ROPE, RopeStyle


def qwen_mlps(config: Config, shares: bool, **storage: Any) -> list[Block]:
    """Each layer's: a mixture, with a shared expert if it `shares`, unless the layer is dense."""

    def test(value: Any) -> bool:
        return isinstance(value, list) and all(type(item) is int for item in value)

    dense = config.read("mlp_only_layers", [], test, "a list of layer numbers")
    step = config.count("decoder_sparse_step", 1)
    mixture = Mixture.of(
        config,
        expert_count(config, "num_experts", "num_local_experts"),
        config.count("moe_intermediate_size"),
        Routing(normalize=config.switch("norm_topk_prob")),
        shared=GatedExpert(config.count("shared_expert_intermediate_size")) if shares else None,
        **storage,
    )
    layers = range(layer_count(config))
    return [Mlp.of(config) if n in dense or (n + 1) % step else mixture for n in layers]


def qwen2_moe(config: Config) -> Decoder:
    config = config.over({**DEFAULTS, "num_key_value_heads": 16})
    if config.switch("use_sliding_window") and "layer_types" not in config:
        # Releases of transformers disagree on which layers would slide.
        raise config.refuse("layer_types", "a kind for each layer, as use_sliding_window is on")
    attention = SelfAttention.of(config, qkv_bias=config.switch("qkv_bias", True))
    return qwen_decoder(config, attention, qwen_mlps(config, shares=True))


def qwen3_moe(config: Config, style: RopeStyle = USUAL_ROPE, **storage: Any) -> Decoder:
    # If any layer slides, they all do.
    config = config.over({**DEFAULTS, "num_key_value_heads": 4}).with_values(max_window_layers=0)
    mlps = qwen_mlps(config, shares=False, **storage)
    return qwen_decoder(config, qwen3_attention(config, style), mlps)
