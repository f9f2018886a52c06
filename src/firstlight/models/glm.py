"""GLM-4.5 to 4.7: DeepSeek-V3's mixture, with ordinary attention or, in 4.7-Flash, with V3's."""

from firstlight.checkpoint import Config
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.deepseek import LatentSelfAttention, decoder_with
from firstlight.models.rope import RopeStyle

DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_nextn_predict_layers": 1,
}


def glm4_moe(config: Config) -> Decoder:
    config = config.over({**DEFAULTS, "routed_scaling_factor": 1.0, "num_key_value_heads": 8})
    options = {"qkv_bias": config.switch("attention_bias"), "qk_norm": config.switch("use_qk_norm")}
    return decoder_with(config, SelfAttention.of(config, RopeStyle(share=0.5), **options))


def glm4_moe_lite(config: Config) -> Decoder:
    config = config.over({**DEFAULTS, "routed_scaling_factor": 1.8, "q_lora_rank": 768})
    return decoder_with(config, LatentSelfAttention.of(config))
