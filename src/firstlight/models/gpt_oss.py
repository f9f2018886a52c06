"""gpt-oss: attention with sinks, a window in every other layer, and experts with clamped gates."""

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Layer, layer_windows
from firstlight.models.mixture import FUSED, Mixture, expert_count
from firstlight.models.rope import RopeStyle

_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_DEFAULTS = {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5}
_ALPHA = 1.702


def gpt_oss(config: Config) -> Decoder:
    config = config.over(
        {**_DEFAULTS, "max_position_embeddings": 131_072, "rope_parameters": _YARN}
    )
    if config.number("swiglu_alpha", _ALPHA) != _ALPHA:
        raise config.refuse("swiglu_alpha", str(_ALPHA))
    bias = config.switch("attention_bias", True)
    attention = SelfAttention.of(
        config, RopeStyle(150_000), qkv_bias=bias, output_bias=bias, sinks=True
    )
    mixture = Mixture.of(
        config,
        expert_count(config, "num_local_experts", "num_experts"),
        config.count("intermediate_size"),
        Routing(normalize=True),  # the same as a softmax over the chosen logits
        routers=("router",),
        fused_as=FUSED,
        is_transposed=True,
        activation="clamped_silu",  # though the config says silu
        limit=config.number("swiglu_limit", 7.0),
        is_biased=True,
    )
    windows = layer_windows(config, slides=lambda layer: layer % 2 == 0)
    return Decoder(config, [Layer(replace(attention, window=own), mixture) for own in windows])
