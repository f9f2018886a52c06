"""Mistral is Llama with a sliding window, unless the config nulls it. Mixtral adds experts."""

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder, language_config, with_images, within_wrapper
from firstlight.models.layer import Block, Layer, layer_windows
from firstlight.models.mixture import Mixture, expert_count
from firstlight.models.mlp import Mlp
from firstlight.models.pixtral import pixtral
from firstlight.models.rope import RopeStyle, query_growth

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


def _decoder(config: Config, attention: SelfAttention, mlp: Block) -> Decoder:
    windows = layer_windows(config, slides=lambda layer: True)
    return Decoder(config, [Layer(replace(attention, window=own), mlp) for own in windows])


def mistral(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "sliding_window": 4096})
    return _decoder(config, SelfAttention.of(config), Mlp.of(config))


def ministral3(config: Config) -> Decoder:
    """Its queries grow with their position."""
    config = config.over({**_DEFAULTS, "head_dim": 128, "rms_norm_eps": 1e-5})
    return _decoder(config, SelfAttention.of(config, **query_growth(config)), Mlp.of(config))


def mistral3(config: Config) -> Decoder:
    text, families = language_config(config, True), {"mistral": mistral, "ministral3": ministral3}
    if (kind := text.text("model_type", "mistral")) not in families:
        raise text.refuse("model_type", " or ".join(families))
    decoder = within_wrapper(families[kind](text), "vision_tower|multi_modal_projector")
    return with_images(config, decoder, pixtral)


def mixtral(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "rms_norm_eps": 1e-5})
    mixture = Mixture.of(
        config,
        expert_count(config, "num_local_experts", "num_experts"),
        config.count("intermediate_size"),
        Routing(normalize=True),
        blocks=("block_sparse_moe", "mlp"),
        has_older_names=True,
    )
    return _decoder(config, SelfAttention.of(config, RopeStyle(1e6)), mixture)
