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
from firstlight.models.parts import Module, matrix
from firstlight.models.qwen import qwen3
from firstlight.models.qwen_moe import qwen3_moe
from firstlight.models.rope import RopeStyle

# Some saves of Qwen3.5 have the second.
_ROOT = Module(("model.visual", "model.language_model.visual"))
_ROPE = RopeStyle(500_000.0, axis_shares=(24, 20, 20))
_NAMES = (("norm1", "norm2"), ["attn.qkv"], "attn.proj", ("mlp.linear_fc1", "mlp.linear_fc2"))


def _merger(encoder: Encoder, module: Module, norms_folded: bool, out: Buffer) -> tuple[Op, ...]:
    residual, folded, hidden = encoder.residual, *map(encoder.folded, ("folded", "merging"))
    before: tuple[Op, Op]
    if norms_folded:
        raw = encoder.folded("folded residual", precise=True)
        before = Fold(residual, raw), encoder.norm(module / "norm", raw, folded)
    else:
        before = (
            encoder.norm(module / "norm", residual, encoder.normed),
            Fold(encoder.normed, folded),
        )
    up = replace(encoder.linear(module / "linear_fc1", folded, hidden), activation="gelu")
    return (*before, up, encoder.linear(module / "linear_fc2", hidden, out))


def read_layer_numbers(config: Config, key: str, depth: int) -> list[int]:
    def is_layers(value: Any) -> bool:
        whole = isinstance(value, list) and all(type(n) is int and 0 <= n < depth for n in value)
        return whole and value == sorted(set(value))

    return list(config.read(key, None, is_layers, "a rising list of its layers"))


def qwen_vision(config: Config, width: int, placeholder: int) -> VisionEncoder:
    depth, places = config.count("depth", high=MAX_LAYERS), config.count("num_position_embeddings")
    if (side := math.isqrt(places)) ** 2 != places:
        raise config.refuse("num_position_embeddings", "a square")
    config.count("out_hidden_size", low=width, high=width)
    encoder = Encoder(config, "num_heads", config.count("spatial_merge_size", high=256), eps=1e-6)
    taps = read_layer_numbers(config, "deepstack_visual_indexes", depth)
    features = [encoder.folded(f"features {n}", width, precise=True) for n in range(1 + len(taps))]
    layers = []
    for index in range(depth):
        layers.append(encoder.block(_ROOT / f"blocks.{index}", *_NAMES))
        if index in taps:
            module = _ROOT / f"deepstack_merger_list.{taps.index(index)}"
            layers.append(_merger(encoder, module, True, features[1 + taps.index(index)]))
    layers.append(_merger(encoder, _ROOT / "merger", False, features[0]))
    frames = config.count("temporal_patch_size", high=256)
    opening = (
        encoder.convolution(_ROOT / "patch_embed.proj", frames),
        encoder.places(matrix(_ROOT / "pos_embed", places, encoder.hidden)),
        encoder.rope(encoder.frequencies(10_000.0, encoder.head_dim // 4) * 2),
    )
    return encoder.vision(opening, layers, features, "qwen3_vl", placeholder, side=side)


def _with_vision(config: Config, decoder: Decoder) -> Decoder:
    placeholder = config.count("image_token_id", 151_655, low=0)
    own = config.section("vision_config").over({"deepstack_visual_indexes": [8, 16, 24]})
    vision = qwen_vision(own, decoder.config.count("hidden_size"), placeholder)
    return replace(decoder, root=("model.language_model",), vision=vision)


def qwen3_vl(config: Config) -> Decoder:
    return _with_vision(config, qwen3(language_config(config), _ROPE))


def qwen3_vl_moe(config: Config) -> Decoder:
    text = language_config(config).with_values(norm_topk_prob=True)
    return _with_vision(config, qwen3_moe(text, _ROPE, fused_as=FUSED, is_transposed=True))
