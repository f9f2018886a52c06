"""Qwen2-MoE and Qwen3-MoE. The first also has a shared expert, behind a gate of its own."""

from __future__ import annotations

from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.ops import Op, Routing
from firstlight.models.decoder import Decoder, layer_windows
from firstlight.models.mixture import MixtureDecoder, expert_count

_DEFAULTS = {"sliding_window": 4096, "max_position_embeddings": 32_768}


class _QwenMixture(MixtureDecoder):
    def is_sparse(self, layer: int) -> bool:
        def test(value: Any) -> bool:
            return isinstance(value, list) and all(type(item) is int for item in value)

        dense = self.config.read("mlp_only_layers", [], test, "a list of layer numbers")
        return layer not in dense and (layer + 1) % self.config.count("decoder_sparse_step", 1) == 0


class _Qwen2Mixture(_QwenMixture):
    def feed_forward(self, prefix: str, layer: int) -> list[Op]:
        ops = super().feed_forward(prefix, layer)
        if not self.is_sparse(layer):
            return ops
        # A gated expert is a mixture of one.
        width = self.config.count("shared_expert_intermediate_size")
        shared = self.expert_weights([f"{prefix}.mlp.shared_expert"], width)
        gate = (f"{prefix}.mlp.shared_expert_gate",)
        return ops + self.mixture("shared", gate, Routing(sigmoid=True), 1, shared)


def _common(config: Config) -> dict[str, Any]:
    slides = config.switch("use_sliding_window")
    return {
        "windows": layer_windows(config, first_sliding=0) if slides else [],
        "experts": expert_count(config, "num_experts", "num_local_experts"),
        "expert_width": config.count("moe_intermediate_size"),
        "routing": Routing(normalize=config.switch("norm_topk_prob")),
    }


def qwen2_moe(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "num_key_value_heads": 16})
    if config.switch("use_sliding_window") and "layer_types" not in config:
        # Releases of transformers disagree on which layers would slide.
        raise config.refuse("layer_types", "a kind for each layer, as use_sliding_window is on")
    return _Qwen2Mixture(config, qkv_bias=config.switch("qkv_bias", True), **_common(config))


def qwen3_moe(config: Config) -> MixtureDecoder:
    config = config.over({**_DEFAULTS, "num_key_value_heads": 4})
    bias = config.switch("attention_bias")
    return _QwenMixture(config, qkv_bias=bias, output_bias=bias, qk_norm=True, **_common(config))
