"""Qwen2 and 2.5 add biases to queries, keys and values. Qwen3 norms each head instead."""

from firstlight.checkpoint import Config
from firstlight.models.decoder import Decoder, layer_windows

_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 32, "max_position_embeddings": 32_768}


def _windows(config: Config) -> list[int | None]:
    if not config.switch("use_sliding_window"):
        return []
    return layer_windows(config, first_sliding=config.count("max_window_layers", 28, low=0))


def qwen2(config: Config) -> Decoder:
    config = config.over(_DEFAULTS)
    return Decoder(config, qkv_bias=True, windows=_windows(config))


def qwen3(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "head_dim": 128})
    bias = config.switch("attention_bias")
    return Decoder(config, qkv_bias=bias, output_bias=bias, qk_norm=True, windows=_windows(config))
