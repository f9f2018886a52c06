"""Mistral is Llama with a sliding window, unless the config nulls it. Mixtral adds experts."""

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.decoder import Decoder, layer_windows
from firstlight.models.mixture import MixtureDecoder, expert_count

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131_072}


def mistral(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "sliding_window": 4096})
    return Decoder(config, windows=layer_windows(config, first_sliding=0))


def mixtral(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "rms_norm_eps": 1e-5})
    return MixtureDecoder(
        config,
        windows=layer_windows(config, first_sliding=0),
        default_theta=1e6,
        experts=expert_count(config, "num_local_experts", "num_experts"),
        expert_width=config.count("intermediate_size"),
        routing=Routing(normalize=True),
        blocks=("block_sparse_moe", "mlp"),
        has_older_names=True,
    )
