"""GLM-4.5 to 5: DeepSeek-V3's mixture, with ordinary attention; in 4.7-Flash with V3's; and in 5
with V3.2's, whose choices later layers may reuse."""

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.deepseek import V3_DEFAULTS, Indexer, LatentSelfAttention, decoder_with
from firstlight.models.layer import layer_count
from firstlight.models.rope import RopeStyle

_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
}


def glm4_moe(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "routed_scaling_factor": 1.0, "num_key_value_heads": 8})
    options = {"qkv_bias": config.switch("attention_bias"), "qk_norm": config.switch("use_qk_norm")}
    return decoder_with(config, SelfAttention.of(config, RopeStyle(share=0.5), **options))


def glm4_moe_lite(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, "routed_scaling_factor": 1.8, "q_lora_rank": 768})
    return decoder_with(config, LatentSelfAttention.of(config))


def _reusing_layers(config: Config) -> list[bool]:
    layers, key = (
        layer_count(config),
        "indexer_types" if "indexer_types" in config else "index_topk_pattern",
    )
    if key not in config:
        period = max(1, config.count("index_topk_freq", 1, low=0))
        offset = config.count("index_skip_topk_offset", 2, low=0)
        key, kinds = (
            "index_skip_topk_offset",
            ["FS"[max(n - offset + 1, 0) % period > 0] for n in range(layers)],
        )
    else:
        kinds = list(config.text(key)) if isinstance(config.values[key], str) else config.texts(key)
    reuses = [own in ("shared", "S") for own in kinds]
    if len(kinds) != layers or reuses[0] or not set(kinds) <= {"full", "shared", "F", "S"}:
        raise config.refuse(
            key, f"{layers} layers that are full or shared, of which the first is full"
        )
    return reuses


def glm_moe_dsa(config: Config) -> Decoder:
    config = config.over({**_DEFAULTS, **V3_DEFAULTS, "q_lora_rank": 2048})
    attention, indexer = LatentSelfAttention.of(config), Indexer.of(config, heads=32)
    indexer = replace(indexer, interleaved=config.switch("indexer_rope_interleave", True))
    mixers = [
        replace(attention, indexer=replace(indexer, reuses=own)) for own in _reusing_layers(config)
    ]
    return decoder_with(config, mixers)
