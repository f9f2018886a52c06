"""Qwen2 and 2.5 add biases to queries, keys and values. Qwen3 norms each head instead."""

from collections.abc import Sequence
from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Block, Layer, layer_count, layer_windows
from firstlight.models.mlp import Mlp
from firstlight.models.rope import USUAL_ROPE, RopeStyle

DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32_768}


def qwen_decoder(config: Config, attention: SelfAttention, mlps: Sequence[Block]) -> Decoder:
    windows: Sequence[int | None] = [None] * len(mlps)
    if config.switch("use_sliding_window"):
        first = config.count("max_window_layers", 28, low=0)
        windows = layer_windows(config, slides=lambda layer: layer >= first)
    mixers = (replace(attention, window=own) for own in windows)
    return Decoder(config, list(map(Layer, mixers, mlps)))


def qwen3_attention(config: Config, style: RopeStyle) -> SelfAttention:
    bias = config.switch("attention_bias")
    return SelfAttention.of(config, style, qkv_bias=bias, output_bias=bias, qk_norm=True)


def qwen2(config: Config, style: RopeStyle = USUAL_ROPE) -> Decoder:
    config = config.over(DEFAULTS)
    attention = SelfAttention.of(config, style, qkv_bias=True)
    return qwen_decoder(config, attention, [Mlp.of(config)] * layer_count(config))


def qwen3(config: Config, style: RopeStyle = USUAL_ROPE) -> Decoder:
    config = config.over({**DEFAULTS, "head_dim": 128})
    attention = qwen3_attention(config, style)
    return qwen_decoder(config, attention, [Mlp.of(config)] * layer_count(config))
