"""Granite is Llama with four multipliers. GraniteMoE adds experts."""

from __future__ import annotations

from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.decoder import Decoder
from firstlight.models.mixture import MixtureDecoder, expert_count


def _common(config: Config) -> dict[str, Any]:
    return {
        "config": config.over({"max_position_embeddings": 2048}),
        "qkv_bias": config.switch("attention_bias"),
        "output_bias": config.switch("attention_bias"),
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "attention_scale": config.number("attention_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1 / config.number("logits_scaling", 1.0),
    }


def granite(config: Config) -> Decoder:
    return Decoder(mlp_bias=config.switch("mlp_bias"), **_common(config))


def granite_moe(config: Config) -> Decoder:
    return MixtureDecoder(
        experts=expert_count(config, "num_local_experts"),
        expert_width=config.count("intermediate_size"),
        routing=Routing(normalize=True),  # the same as a softmax over the chosen logits
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        fused_as=("input_linear.weight", "output_linear.weight"),
        **_common(config),
    )
