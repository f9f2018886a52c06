"""Granite is Llama with four multipliers. GraniteMoE adds experts, and Granite 4 Mamba-2."""

from collections.abc import Sequence
from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Block, Layer, layer_count, layers_of_type
from firstlight.models.mamba import RECURRENT, RENAMED_TYPES, Mamba2
from firstlight.models.mixture import Mixture, expert_count
from firstlight.models.mlp import Mlp, require_silu
from firstlight.models.rope import USUAL_ROPE, RopeStyle


def _decoder(
    config: Config,
    mlp: Block,
    others: Sequence[Block | None] = (),
    style: RopeStyle | None = USUAL_ROPE,
) -> Decoder:
    """`others` has the mixer of each layer that has no attention."""
    config = config.over({"max_position_embeddings": 2048})
    bias, scale = config.switch("attention_bias"), config.number("attention_multiplier", 1.0)
    attention = SelfAttention.of(config, style, scale=scale, qkv_bias=bias, output_bias=bias)
    return Decoder(
        config,
        [Layer(own or attention, mlp) for own in others or [None] * layer_count(config)],
        embedding_scale=config.number("embedding_multiplier", 1.0),
        residual_scale=config.number("residual_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def granite(config: Config) -> Decoder:
    return _decoder(config, Mlp.of(config, config.switch("mlp_bias")))


def _mixture(config: Config) -> Mixture:
    return Mixture.of(
        config,
        expert_count(config, "num_local_experts"),
        config.count("intermediate_size"),
        Routing(normalize=True),  # the same as a softmax over the chosen logits
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        fused_as=("input_linear.weight", "output_linear.weight"),
    )


def granite_moe(config: Config) -> Decoder:
    return _decoder(config, _mixture(config))


def granite_hybrid(config: Config) -> Decoder:
    names, layers = ("input_linear", "output_linear"), layer_count(config)
    require_silu(config)
    mlp: Block = Mlp(
        config.count("shared_intermediate_size", 1024), False, None, "shared_mlp", names, True
    )
    if config.over({"num_local_experts": 8}).values["num_local_experts"]:
        mlp = replace(_mixture(config), shared=mlp)
    key = "layer_types" if "layer_types" in config else "layers_block_type"
    kinds = [RENAMED_TYPES.get(own, own) for own in config.texts(key)] or [RECURRENT] * layers
    recurrent = layers_of_type(config.with_values(layer_types=kinds), RECURRENT, bool)
    mamba = None
    if any(recurrent):
        heads, inner = config.count("mamba_n_heads", 128), config.count("mamba_expand", 2)
        config = config.with_values(mamba_d_head=inner * config.count("hidden_size") // heads)
        keys = ("mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state", "mamba_d_conv")
        sized = config.over({"mamba_n_heads": heads, "mamba_n_groups": 1, "mamba_d_state": 256})
        biases = config.switch("mamba_conv_bias", True), config.switch("mamba_proj_bias")
        mamba = Mamba2.of(sized, keys, "mamba", *biases)
    style = USUAL_ROPE if config.text("position_embedding_type", "") == "rope" else None
    return _decoder(config, mlp, [mamba if own else None for own in recurrent], style)
