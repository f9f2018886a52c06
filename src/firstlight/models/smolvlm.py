"""SmolVLM, which transformers also calls Idefics3: Llama, and SigLIP on square tiles."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Fold, VisionEncoder
from firstlight.models.decoder import Decoder
from firstlight.models.encoder import Encoder
from firstlight.models.layer import layer_count
from firstlight.models.llama import llama

_ROOT = "model.vision_model"
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}


def _vision(whole: Config, width: int) -> VisionEncoder:
    config, merge = whole.section("vision_config").over(_DEFAULTS), whole.count("scale_factor", 2)
    side = config.count("image_size", high=4096) // config.count("patch_size")
    if not side or side % merge:
        raise whole.refuse("scale_factor", f"a divisor of {side}, the patches along a tile")
    eps = config.number("layer_norm_eps", 1e-6)
    encoder, layers = Encoder(config, "num_attention_heads", merge, side, eps), []
    for at in (f"{_ROOT}.encoder.layers.{index}" for index in range(layer_count(config))):
        norms, mlp = ([f"{at}.{name}{n}" for n in (1, 2)] for name in ("layer_norm", "mlp.fc"))
        qkv = [f"{at}.self_attn.{name}_proj" for name in "qkv"]
        layers.append(encoder.block(norms, qkv, f"{at}.self_attn.out_proj", mlp))
    folded, features = encoder.folded("folded"), encoder.folded("features", width, precise=True)
    connector = (
        encoder.norm(f"{_ROOT}.post_layernorm", encoder.residual, encoder.normed),
        Fold(encoder.normed, folded),
        encoder.linear("model.connector.modality_projection.proj", folded, features, bias=False),
    )
    modules = (f"{_ROOT}.embeddings.patch_embedding", f"{_ROOT}.embeddings.position_embedding")
    placeholder = whole.count("image_token_id", 128_257, low=0)
    return encoder.vision(modules, [], None, [*layers, connector], [features], placeholder)


def smolvlm(config: Config) -> Decoder:
    text = config.section("text_config")
    if text.text("model_type", "llama") != "llama":
        raise text.refuse("model_type", "llama")
    decoder = llama(text.with_values(tie_word_embeddings=config.switch("tie_word_embeddings")))
    vision = _vision(config, text.count("hidden_size"))
    return replace(decoder, root=("model.text_model",), vision=vision)
