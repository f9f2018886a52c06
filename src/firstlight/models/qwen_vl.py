"""Qwen3-VL: Qwen3 with rope on three axes, and a vision encoder that feeds several layers."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.ops import Buffer, Fold, Op, VisionEncoder
from firstlight.models.decoder import Decoder, language_config
from firstlight.models.encoder import Encoder
from firstlight.models.layer import MAX_LAYERS
from firstlight.models.mixture import FUSED
from firstlight.models.qwen import qwen3
from firstlight.models.qwen_moe import qwen3_moe
from firstlight.models.rope import RopeStyle

_ROOT = "model.visual"
_ROPE = RopeStyle(500_000.0, three_axes=True)


def _merger(encoder: Encoder, module: str, norms_folded: bool, out: Buffer) -> tuple[Op, ...]:
    residual, folded, hidden = encoder.residual, *map(encoder.folded, ("folded", "merging"))
    before: tuple[Op, Op]
    if norms_folded:
        raw = encoder.folded("folded residual", precise=True)
        before = Fold(residual, raw), encoder.norm(f"{module}.norm", raw, folded)
    else:
        before = (
            encoder.norm(f"{module}.norm", residual, encoder.normed),
            Fold(encoder.normed, folded),
        )
    up = replace(encoder.linear(f"{module}.linear_fc1", folded, hidden), activation="gelu")
    return (*before, up, encoder.linear(f"{module}.linear_fc2", hidden, out))


def _vision(config: Config, width: int, placeholder: int) -> VisionEncoder:
    depth, places = config.count("depth", high=MAX_LAYERS), config.count("num_position_embeddings")
    if math.isqrt(places) ** 2 != places:
        raise config.refuse("num_position_embeddings", "a square")
    config.count("out_hidden_size", low=width, high=width)
    merge = config.count("spatial_merge_size", high=256)
    encoder = Encoder(config, "num_heads", merge, math.isqrt(places), eps=1e-6)

    def is_layers(value: Any) -> bool:
        whole = isinstance(value, list) and all(type(n) is int and 0 <= n < depth for n in value)
        return whole and value == sorted(set(value))

    config = config.over({"deepstack_visual_indexes": [8, 16, 24]})
    taps = config.read("deepstack_visual_indexes", None, is_layers, "a rising list of its layers")
    features = [encoder.folded(f"features {n}", width, precise=True) for n in range(1 + len(taps))]
    layers = []
    for index in range(depth):
        at = f"{_ROOT}.blocks.{index}"
        norms, mlp = ([f"{at}.{name}{n}" for n in (1, 2)] for name in ("norm", "mlp.linear_fc"))
        layers.append(encoder.block(norms, [f"{at}.attn.qkv"], f"{at}.attn.proj", mlp))
        if index in taps:
            module = f"{_ROOT}.deepstack_merger_list.{taps.index(index)}"
            layers.append(_merger(encoder, module, True, features[1 + taps.index(index)]))
    layers.append(_merger(encoder, f"{_ROOT}.merger", False, features[0]))
    return encoder.vision(
        (f"{_ROOT}.patch_embed.proj", f"{_ROOT}.pos_embed"),
        [config.count("temporal_patch_size", high=256)],
        config.section("rope_parameters").number("rope_theta", 10_000.0),
        layers,
        features,
        placeholder,
    )


def _with_vision(config: Config, decoder: Decoder) -> Decoder:
    placeholder = config.count("image_token_id", 151_655, low=0)
    vision = _vision(
        config.section("vision_config"), decoder.config.count("hidden_size"), placeholder
    )
    return replace(decoder, root=("model.language_model",), vision=vision)


def qwen3_vl(config: Config) -> Decoder:
    return _with_vision(config, qwen3(language_config(config), _ROPE))


def qwen3_vl_moe(config: Config) -> Decoder:
    text = language_config(config).with_values(norm_topk_prob=True)
    return _with_vision(config, qwen3_moe(text, _ROPE, fused_as=FUSED, is_transposed=True))
