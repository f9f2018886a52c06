"""MiniMax-M2: norms that span all of a layer's queries, and all its keys; and sigmoid routing."""

from firstlight.checkpoint import Config
from firstlight.graph.ops import Routing
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder, drafting_layers
from firstlight.models.layer import Layer, layer_count
from firstlight.models.mixture import Mixture, expert_count
from firstlight.models.rope import RopeStyle


def minimax_m2(config: Config) -> Decoder:
    config = config.over(
        {"head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 196_608}
    )
    size, layers = config.count("head_dim"), layer_count(config)
    style = RopeStyle(5e6, share=config.count("rotary_dim", size) / size)
    attention = SelfAttention.of(config, style, qk_norm=True, norms_span_heads=True)
    mixture = Mixture.of(
        config,
        expert_count(config, "num_local_experts", "num_experts"),
        config.count("intermediate_size"),
        Routing(sigmoid=True, normalize=True),
        corrects_scores=True,
        correction="e_score_correction_bias",
        blocks=("block_sparse_moe", "mlp"),
        has_older_names=True,
    )
    drafting = drafting_layers(
        config.with_values(num_mtp_layers=config.values.get("num_mtp_modules")), layers
    )
    return Decoder(config, [Layer(attention, mixture)] * layers, unused=(drafting,))
