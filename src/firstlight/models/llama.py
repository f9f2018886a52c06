"""Llama 2 to 3.3, and the many models that share their shape, such as SmolLM2."""

from firstlight.checkpoint import Config
from firstlight.models.decoder import Decoder


def llama(config: Config) -> Decoder:
    config = config.over({"max_position_embeddings": 2048})
    bias = config.switch("attention_bias")
    return Decoder(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.switch("mlp_bias"))
