"""Pixtral, the vision encoder of Mistral 3: Llama's layers, with rope by row and column."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Fold, VisionEncoder
from firstlight.models.encoder import Encoder
from firstlight.models.layer import layer_count
from firstlight.models.mlp import read_gelu
from firstlight.models.parts import llava_module

_ROOT, _PROJECTOR = map(llava_module, ("vision_tower", "multi_modal_projector"))
_DEFAULTS = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
_DEFAULTS |= {"num_attention_heads": 16, "patch_size": 16}
_MLP = [f"feed_forward.{name}_proj" for name in ("gate", "up", "down")]
_QKV = [f"attention.{name}_proj" for name in "qkv"]
_NAMES = (("attention_norm", "ffn_norm"), _QKV, "attention.o_proj", _MLP)


def pixtral(whole: Config, text: Config) -> VisionEncoder:
    config = whole.section("vision_config").over({**_DEFAULTS, "hidden_act": "gelu"})
    if config.text("model_type", "pixtral") != "pixtral":
        raise config.refuse("model_type", "pixtral")
    whole.count("vision_feature_layer", -1, low=-1, high=-1)
    merge, count = whole.count("spatial_merge_size", 2, high=256), layer_count(config)
    encoder = Encoder(config, "num_attention_heads", merge, 1e-5, is_gated=True, bias=False)
    residual, embedded = encoder.residual, replace(encoder.residual, name="embedded")
    frequencies = encoder.frequencies(10_000.0, encoder.head_dim // 2)
    opening = (
        replace(encoder.convolution(_ROOT / "patch_conv", bias=False), out=embedded),
        encoder.norm(_ROOT / "ln_pre", embedded, residual),
        encoder.rope(frequencies[0::2] + frequencies[1::2]),
    )
    layers = [encoder.block(_ROOT / f"transformer.layers.{n}", *_NAMES) for n in range(count)]

    width, bias = text.count("hidden_size"), whole.switch("multimodal_projector_bias")
    folded, merged = encoder.folded("folded"), encoder.folded("merged", encoder.hidden)
    hidden, features = encoder.folded("merging", width), encoder.folded("features", width, True)
    activation = read_gelu(whole.over({"projector_hidden_act": "gelu"}), "projector_hidden_act")
    norm = encoder.norm(_PROJECTOR / "norm", residual, encoder.normed)
    projector = (
        replace(norm, eps=text.number("rms_norm_eps", 1e-6)),
        Fold(encoder.normed, folded, "by_channel"),
        encoder.linear(_PROJECTOR / "patch_merger.merging_layer", folded, merged, bias=False),
        replace(
            encoder.linear(_PROJECTOR / "linear_1", merged, hidden, bias), activation=activation
        ),
        encoder.linear(_PROJECTOR / "linear_2", hidden, features, bias),
    )
    placeholder = whole.count("image_token_index", whole.count("image_token_id", 10, low=0), low=0)
    return encoder.vision(opening, [*layers, projector], [features], "pixtral", placeholder)
