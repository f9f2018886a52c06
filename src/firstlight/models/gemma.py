"""Gemma 3: norms around each block, and five windowed layers to each full one, with two ropes."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder, language_config, within_wrapper
from firstlight.models.layer import Layer, layer_windows
from firstlight.models.mlp import Mlp, read_gelu
from firstlight.models.rope import FULL, SLIDING, RopeStyle, for_layer_type

# Its published configs leave out whatever has its default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
NORMS = ("input_layernorm", "pre_feedforward_layernorm")
OUTPUT_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def gemma3_text(config: Config) -> Decoder:
    config = config.over(_DEFAULTS)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.values.get(key):
            raise config.refuse(key, "no value, as in Gemma 3", "Choose a model without it.")
    bias, scale = (
        config.switch("attention_bias"),
        config.number("query_pre_attn_scalar", 256) ** -0.5,
    )
    options = {"scale": scale, "qkv_bias": bias, "output_bias": bias, "qk_norm": True}
    full = SelfAttention.of(for_layer_type(config, FULL), RopeStyle(1e6), **options)
    sliding = SelfAttention.of(for_layer_type(config, SLIDING), RopeStyle(1e4), **options)
    mlp = Mlp(config.count("intermediate_size"), activation=read_gelu(config, "hidden_activation"))
    period = config.count("sliding_window_pattern", config.count("_sliding_window_pattern", 6))
    layers = [
        Layer(replace(sliding, window=window) if window else full, mlp, NORMS, OUTPUT_NORMS)
        for window in layer_windows(config, slides=lambda layer: (layer + 1) % period > 0)
    ]
    embedding_scale = config.count("hidden_size") ** 0.5
    return Decoder(config, layers, norm_offset=1.0, embedding_scale=embedding_scale)


def gemma3(config: Config) -> Decoder:
    text = gemma3_text(language_config(config, tied_by_default=True))
    return within_wrapper(text, "vision_tower|multi_modal_projector")
