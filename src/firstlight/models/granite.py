"""Granite is Llama with four multipliers. GraniteMoE adds experts."""

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Block, Layer, layer_count
from firstlight.models.mixture import Mixture, expert_count
from firstlight.models.mlp import Mlp


def _decoder(config: Config, mlp: Block) -> Decoder:
    config = config.over({"max_position_embeddings": 2048})
    bias, scale = config.switch("attention_bias"), config.number("attention_multiplier", 1.0)
    attention = SelfAttention.of(config, scale=scale, qkv_bias=bias, output_bias=bias)
    return Decoder(
        config,
        [Layer(attention, mlp)] * layer_count(config),
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def granite(config: Config) -> Decoder:
    return _decoder(config, Mlp.of(config, config.switch("mlp_bias")))


def granite_moe(config: Config) -> Decoder:
    mixture = Mixture.of(
        config,
        expert_count(config, "num_local_experts"),
        config.count("intermediate_size"),
        Routing(normalize=True),  # the same as a softmax over the chosen logits
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        fused_as=("input_linear.weight", "output_linear.weight"),
    )
    return _decoder(config, mixture)
