"""Qwen3-VL, dense and MoE: Qwen3 under another root, and the weights of a vision tower."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.weights import Part, Use, Weight
from firstlight.models.decoder import MAX_LAYERS, Decoder
from firstlight.models.qwen import qwen3
from firstlight.models.qwen_moe import qwen3_moe

_ROOT = "model.visual"


def _layer(module: str, *shape: int) -> Iterator[Weight]:
    for leaf, own in (("weight", shape), ("bias", shape[:1])):
        yield Weight((Part((f"{_ROOT}.{module}",), leaf, own),), use=Use.TOWER)


def _tower(config: Config) -> Iterator[Weight]:
    hidden, width = config.count("hidden_size"), config.count("intermediate_size")
    depth, patch = config.count("depth", high=MAX_LAYERS), config.count("patch_size", high=256)
    frames = config.count("temporal_patch_size", high=256)
    merged = hidden * config.count("spatial_merge_size", high=256) ** 2

    def is_layers(value: Any) -> bool:
        return (
            isinstance(value, list)
            and len(value) <= MAX_LAYERS
            and all(type(layer) is int and layer >= 0 for layer in value)
        )

    def merger(module: str, normed: int) -> Iterator[Weight]:
        yield from _layer(f"{module}.norm", normed)
        yield from _layer(f"{module}.linear_fc1", merged, merged)
        yield from _layer(f"{module}.linear_fc2", config.count("out_hidden_size"), merged)

    channels = config.count("in_channels", 3, high=256)
    yield from _layer("patch_embed.proj", hidden, channels, frames, patch, patch)
    yield next(_layer("pos_embed", config.count("num_position_embeddings"), hidden))
    for block in (f"blocks.{index}" for index in range(depth)):
        yield from _layer(f"{block}.norm1", hidden)
        yield from _layer(f"{block}.attn.qkv", 3 * hidden, hidden)
        yield from _layer(f"{block}.attn.proj", hidden, hidden)
        yield from _layer(f"{block}.norm2", hidden)
        yield from _layer(f"{block}.mlp.linear_fc1", width, hidden)
        yield from _layer(f"{block}.mlp.linear_fc2", hidden, width)
    yield from merger("merger", hidden)
    taps = config.read("deepstack_visual_indexes", [8, 16, 24], is_layers, "a list of layers")
    for index in range(len(taps)):
        yield from merger(f"deepstack_merger_list.{index}", merged)


def _qwen3_vl(config: Config, language: Callable[[Config], Decoder], **fixed: Any) -> Decoder:
    """Text has one position on all three axes of the multimodal rope, so it needs only Qwen3's."""
    text = config.section("text_config")
    tied = config.switch("tie_word_embeddings") or text.switch("tie_word_embeddings")
    decoder = language(text.with_values(tie_word_embeddings=tied, **fixed))
    tower = list(_tower(config.section("vision_config")))
    return replace(decoder, root="model.language_model", tower=tower)


def qwen3_vl(config: Config) -> Decoder:
    return _qwen3_vl(config, qwen3)


def qwen3_vl_moe(config: Config) -> Decoder:
    return _qwen3_vl(config, qwen3_moe, norm_topk_prob=True)
