"""Llama 2 to 3.3, and the many models that share their shape, such as SmolLM2."""

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Layer, layer_count
from firstlight.models.mlp import Mlp


def llama(config: Config) -> Decoder:
    config = config.over({"max_position_embeddings": 2048})
    bias = config.switch("attention_bias")
    attention = SelfAttention.of(config, qkv_bias=bias, output_bias=bias)
    mlp = Mlp.of(config, config.switch("mlp_bias"))
    return Decoder(config, [Layer(attention, mlp)] * layer_count(config))
