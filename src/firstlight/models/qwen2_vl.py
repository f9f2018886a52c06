"""Qwen2.5-VL: Qwen2 with rope on three axes, and an encoder that mostly attends in windows."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Fold, VisionEncoder
from firstlight.models.decoder import Decoder, language_config
from firstlight.models.encoder import Encoder
from firstlight.models.layer import MAX_LAYERS
from firstlight.models.parts import Module
from firstlight.models.qwen import qwen2
from firstlight.models.qwen_vl import read_layer_numbers
from firstlight.models.rope import RopeStyle

# As they are stored, and as transformers holds them.
_ROOT, _TEXT_ROOT = Module(("visual", "model.visual")), ("model", "model.language_model")
_ROPE = RopeStyle(1e6, axis_shares=(16, 24, 24), axes_take_turns=False)
_TEXT = {"rms_norm_eps": 1e-5, "num_key_value_heads": 8, "max_window_layers": 80}
_VISION = {"depth": 32, "hidden_act": "silu", "intermediate_size": 3420, "num_heads": 16}
_VISION |= {"patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
_VISION |= {"hidden_size": 3584, "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31]}
_MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
_NAMES = (("norm1", "norm2"), ["attn.qkv"], "attn.proj", _MLP)


def _vision(whole: Config, width: int) -> VisionEncoder:
    config = whole.section("vision_config").over(_VISION)
    config.count("out_hidden_size", width, low=width, high=width)
    merge, depth = (
        config.count("spatial_merge_size", high=256),
        config.count("depth", high=MAX_LAYERS),
    )
    encoder = Encoder(config, "num_heads", merge, eps=1e-6, is_gated=True)
    window = config.count("window_size", low=merge * encoder.patch) // (merge * encoder.patch)
    full = read_layer_numbers(config, "fullatt_block_indexes", depth)
    frames = config.count("temporal_patch_size", high=256)
    opening = (
        encoder.convolution(_ROOT / "patch_embed.proj", frames, bias=False),
        encoder.rope(encoder.frequencies(10_000.0, encoder.head_dim // 4) * 2),
    )
    layers = [encoder.block(_ROOT / f"blocks.{n}", *_NAMES, n not in full) for n in range(depth)]
    folded, hidden = map(encoder.folded, ("folded", "merging"))
    features = encoder.folded("features", width, precise=True)
    merger = (
        encoder.norm(_ROOT / "merger.ln_q", encoder.residual, encoder.normed),
        Fold(encoder.normed, folded),
        replace(encoder.linear(_ROOT / "merger.mlp.0", folded, hidden), activation="gelu"),
        encoder.linear(_ROOT / "merger.mlp.2", hidden, features),
    )
    placeholder = whole.count("image_token_id", 151_655, low=0)
    return encoder.vision(
        opening, [*layers, merger], [features], "qwen2_vl", placeholder, window=window
    )


def qwen2_5_vl(config: Config) -> Decoder:
    """Its publisher's configs have the language model's fields at the top."""
    text = language_config(config) if "text_config" in config else config
    vision = _vision(config, text.count("hidden_size"))
    return replace(qwen2(text.over(_TEXT), _ROPE), root=_TEXT_ROOT, vision=vision)
