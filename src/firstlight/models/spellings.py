"""Applies --hf-overrides, which mean the same however either spells a field."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from firstlight.checkpoint import Config
from firstlight.models.rope import overridden_rope

_SYNONYMS = (
    {"dtype", "torch_dtype"},
    {"num_experts", "num_local_experts", "n_routed_experts"},
    {"num_mtp_layers", "num_nextn_predict_layers"},
    {"quantization_config", "compression_config"},
)
_VISION_SYNONYMS = ({"num_heads", "num_attention_heads"}, {"depth", "num_hidden_layers"})
# transformers 5 saves layer_types, which it works out from these.
_LAYER_PATTERNS = {"use_sliding_window", "max_window_layers", "num_hidden_layers"}
_LAYER_PATTERNS |= {"sliding_window_pattern", "full_attention_interval"}
_NOT_THE_LANGUAGE_MODELS = ("model_type", "architectures", "text_config", "vision_config")


def _renamed(config: Config, given: Config, synonyms: tuple[set[str], ...]) -> Config:
    """Each override also replaces the other names of its field."""
    values = dict(given.values)
    for names in synonyms:
        for name in names & given.values.keys():
            values = dict.fromkeys(names & config.values.keys(), given.values[name]) | values
    return config.with_values(**values)


def _language(config: Config, given: Config) -> Config:
    if given.values.keys() & _LAYER_PATTERNS:
        config = config.with_values(layer_types=None)
    return _renamed(config, given, _SYNONYMS).with_values(**overridden_rope(config, given))


def overridden(config: Config, overrides: Mapping[str, Any]) -> Config:
    """A nested config is updated. The language model's fields reach it from the top level too."""
    given = Config(overrides, Path("--hf-overrides"))
    nested = {}
    if "text_config" in config or "text_config" in given:
        shared = {k: v for k, v in overrides.items() if k not in _NOT_THE_LANGUAGE_MODELS}
        text = _language(config.section("text_config"), Config(shared, given.path))
        nested["text_config"] = _language(text, given.section("text_config")).values
    if "vision_config" in given:
        sections = config.section("vision_config"), given.section("vision_config")
        nested["vision_config"] = _renamed(*sections, _VISION_SYNONYMS).values
    return _language(config, given).with_values(**nested)
