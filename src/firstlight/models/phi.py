"""Phi-3 and Phi-4 are Llama with fused projections, and LongRoPE."""

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Layer, layer_windows
from firstlight.models.mlp import Mlp
from firstlight.models.rope import RopeStyle, read_positions

_LENGTHS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}


def phi3(config: Config) -> Decoder:
    config = config.over({**_LENGTHS, "rms_norm_eps": 1e-5})
    attention = SelfAttention.of(config, RopeStyle(share=1.0, is_long=True), is_fused=True)
    mlp = Mlp.of(config, projections=("gate_up_proj", "down_proj"), is_fused=True)
    # Several of them name a window that is longer than their context.
    windows = layer_windows(
        config, slides=lambda _: config.count("sliding_window") < read_positions(config)
    )
    return Decoder(config, [Layer(replace(attention, window=own), mlp) for own in windows])
