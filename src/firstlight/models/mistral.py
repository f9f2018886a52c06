"""Mistral: Llama with a sliding window, unless the config sets it to null."""

from firstlight.checkpoint import Config
from firstlight.models.decoder import Decoder, layer_windows

_DEFAULTS = {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}


def mistral(config: Config) -> Decoder:
    config = config.over(_DEFAULTS)
    return Decoder(config, windows=layer_windows(config, first_sliding=0))
