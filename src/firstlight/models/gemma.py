"""Gemma 3: norms around each block, and five windowed layers to each full one, with two ropes."""

from __future__ import annotations

import math
from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Fold, Norm, VisionEncoder
from firstlight.graph.weights import Part, Use
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder, language_config, with_images, within_wrapper
from firstlight.models.layer import Layer, layer_windows
from firstlight.models.mlp import Mlp, read_gelu
from firstlight.models.parts import Module, linear, llava_module, vector
from firstlight.models.rope import FULL, SLIDING, RopeStyle, for_layer_type
from firstlight.models.siglip import Siglip, patches_along

# Its published configs leave out whatever has its default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_VISION = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_VISION |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
# Later versions of transformers drop SigLIP's inner name.
_TOWER = Module((*llava_module("vision_tower.vision_model"), *llava_module("vision_tower")))
_PROJECTOR = llava_module("multi_modal_projector")
_POOLING_HEAD = r"(model\.)?vision_tower\.(vision_model\.)?head\..*", "Gemma pools by itself"
NORMS = ("input_layernorm", "pre_feedforward_layernorm")
OUTPUT_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")


def gemma3_text(config: Config, sees_spans: bool = False) -> Decoder:
    config = config.over(_DEFAULTS)
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if config.values.get(key):
            raise config.refuse(key, "no value, as in Gemma 3", "Choose a model without it.")
    bias, scale = (
        config.switch("attention_bias"),
        config.number("query_pre_attn_scalar", 256) ** -0.5,
    )
    options = {"scale": scale, "qkv_bias": bias, "output_bias": bias, "qk_norm": True}
    options["sees_spans"] = sees_spans
    full = SelfAttention.of(for_layer_type(config, FULL), RopeStyle(1e6), **options)
    sliding = SelfAttention.of(for_layer_type(config, SLIDING), RopeStyle(1e4), **options)
    mlp = Mlp(config.count("intermediate_size"), activation=read_gelu(config, "hidden_activation"))
    period = config.count("sliding_window_pattern", config.count("_sliding_window_pattern", 6))
    layers = [
        Layer(replace(sliding, window=window) if window else full, mlp, NORMS, OUTPUT_NORMS)
        for window in layer_windows(config, slides=lambda layer: (layer + 1) % period > 0)
    ]
    embedding_scale = config.count("hidden_size") ** 0.5
    return Decoder(config, layers, norm_offset=1.0, embedding_scale=embedding_scale)


def _vision(whole: Config, text: Config) -> VisionEncoder:
    """SigLIP, whose patches are averaged in squares."""
    config = whole.section("vision_config").over(_VISION)
    if config.text("model_type", "siglip_vision_model") != "siglip_vision_model":
        raise config.refuse("model_type", "siglip_vision_model")
    side, tokens = patches_along(config), whole.count("mm_tokens_per_image", 256)
    if not side or side % math.isqrt(tokens) or math.isqrt(tokens) ** 2 != tokens:
        raise whole.refuse("mm_tokens_per_image", f"the square of a divisor of {side}")
    encoder = Siglip(config, side // math.isqrt(tokens))
    hidden, width = encoder.hidden, text.count("hidden_size")
    pooled, normed = encoder.folded("pooled", hidden, True), encoder.folded("folded", hidden)
    features = encoder.folded("features", width, precise=True)
    leaf, shape = "mm_input_projection_weight", (width, hidden)
    projection = Part(_PROJECTOR, leaf, shape, stored=shape[::-1], is_transposed=True)
    scales = vector(_PROJECTOR / "mm_soft_emb_norm", hidden)
    connector = (
        Fold(encoder.normed, pooled, "sum", scale=encoder.merge**-2),
        Norm(pooled, scales, encoder.eps, normed, offset=1.0),
        linear(normed, [projection], features, use=Use.VISION),
    )
    placeholder, *marks = (
        whole.count(f"{name}_token_index", whole.count(f"{name}_token_id", own, low=0), low=0)
        for name, own in (("image", 262_144), ("boi", 255_999), ("eoi", 256_000))
    )
    return encoder.then(_TOWER, connector, features, "gemma3", placeholder, tuple(marks))


def gemma3(config: Config) -> Decoder:
    text = gemma3_text(language_config(config, tied_by_default=True), sees_spans=True)
    text = within_wrapper(text, "vision_tower|multi_modal_projector")
    return with_images(config, replace(text, unused=(*text.unused, _POOLING_HEAD)), _vision)
