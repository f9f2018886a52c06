"""SmolLM3 is Llama with no rope in some layers. Those layers may have a sliding window."""

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Layer, layer_count, layer_windows
from firstlight.models.mlp import Mlp
from firstlight.models.rope import RopeStyle

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "tie_word_embeddings": True,
}


def _layers_with_rope(config: Config) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that has rope."""
    layers = layer_count(config)
    if "no_rope_layers" not in config:
        interval = config.count("no_rope_layer_interval", 4)
        return [number % interval != 0 for number in range(1, layers + 1)]

    def test(value: object) -> bool:
        return isinstance(value, list) and len(value) >= layers and all(v in (0, 1) for v in value)

    marks = config.read("no_rope_layers", None, test, f"a 0 or 1 for each of {layers} layers")
    return [mark == 1 for mark in marks[:layers]]


def smollm3(config: Config) -> Decoder:
    config = config.over(_DEFAULTS)
    bias, slides = config.switch("attention_bias"), config.switch("use_sliding_window")
    attention = SelfAttention.of(config, RopeStyle(2e6), qkv_bias=bias, output_bias=bias)
    mlp = Mlp.of(config, config.switch("mlp_bias"))
    has_rope = _layers_with_rope(config)
    windows = layer_windows(config, slides=lambda layer: slides and not has_rope[layer])
    mixers = (
        replace(attention, rope=attention.rope if rotates else None, window=window)
        for rotates, window in zip(has_rope, windows, strict=True)
    )
    return Decoder(config, [Layer(mixer, mlp) for mixer in mixers])
