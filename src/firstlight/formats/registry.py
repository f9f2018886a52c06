"""Which format a checkpoint says that it is in."""

from __future__ import annotations

from pathlib import Path

from firstlight.checkpoint import Config, read_json
from firstlight.errors import refusal, show
from firstlight.formats.awq import awq
from firstlight.formats.compressed_tensors import compressed_tensors
from firstlight.formats.fp8 import fp8
from firstlight.formats.gptq import gptq
from firstlight.formats.layout import Format
from firstlight.formats.planned_kinds import AT_LOAD

_FORMATS = {"awq": awq, "gptq": gptq, "compressed-tensors": compressed_tensors, "fp8": fp8}
_UNQUANTIZED = Format("unquantised", lambda outputs, inputs: (), tuple(AT_LOAD), quantized=False)


def read_quantization(folder: Path, config: Config) -> Config:
    """The settings of the checkpoint's format. Older GPTQ models keep them in their own file."""
    if "quantization_config" in config:
        return config.section("quantization_config")
    if "quantization_config" in config.section("text_config"):
        return config.section("text_config").section("quantization_config")
    older = read_json(folder / "quantize_config.json", optional=True)
    return older.over({"quant_method": "gptq"}) if older.values else older


def read_format(quantization: Config) -> Format:
    if not quantization.values:
        return _UNQUANTIZED
    method = quantization.text("quant_method")
    if method not in _FORMATS:
        raise refusal(
            "unknown-format",
            "Firstlight does not read this checkpoint's quantised format",
            found=f"quant_method {show(method)}",
            expected=", ".join(_FORMATS),
            fix="Use such a release, or the unquantised one with --quantization int4 or int8.",
        )
    return _FORMATS[method](quantization)
