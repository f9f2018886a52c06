"""GPTQ, versions 1 and 2: codes packed along the inputs, and zeros along the outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from firstlight.checkpoint import Config
from firstlight.formats.layout import (
    WORDS,
    Expected,
    Format,
    Layout,
    Tensors,
    read_bits,
    read_group,
    words_for,
)
from firstlight.graph.kinds import INTEGERS, BlockQuant, group_count

if TYPE_CHECKING:
    from firstlight.formats.rows import Rows


def _layout(outputs: int, inputs: int, kind: BlockQuant, version_1: bool) -> Layout:
    bits = kind.element.bits

    def open_tensors(tensors: Tensors) -> Callable[[int, int], Rows]:
        from firstlight.formats import words
        from firstlight.formats.rows import BlockRows, widen

        codes, scales = tensors["qweight"].array(), tensors["scales"].array()
        zeros = tensors["qzeros"].array().view("u4")
        if version_1:
            # It stores each zero less one, subtracted from the whole word, borrows and all.
            zeros = zeros + (0x11111111 if bits == 4 else 0x01010101)
        order = words.read_order(tensors.get("g_idx"), kind, inputs)

        def read(first: int, end: int) -> Rows:
            rows = BlockRows(
                kind,
                inputs,
                words.as_bytes(codes[:, first:end].T),
                widen(scales[:, first:end].T, tensors["scales"].dtype),
                words.zeros_by_row(zeros, bits, first, end),
            )
            return words.in_order(rows, order)

        return read

    groups = group_count(inputs, kind.group)
    expected = {
        "qweight": Expected([(words_for(inputs, bits), outputs)], WORDS),
        "qzeros": Expected([(groups, words_for(outputs, bits))], WORDS),
        "scales": Expected([(groups, outputs)]),
        "g_idx": Expected([(inputs,)], ("int32", "int64"), required=kind.ordered),
    }
    return Layout(kind, expected, open_tensors, maps_whole=True)


def _kind(config: Config) -> BlockQuant:
    group = read_group(config, "group_size")
    ordered = config.switch("desc_act") and group is not None
    return INTEGERS[read_bits(config, "bits", *INTEGERS)].grouped(group, ordered)


def gptq(config: Config) -> Format:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    if config.text(key, "gptq") not in ("gptq", "gptq_v2"):
        raise config.refuse(key, "gptq or gptq_v2", "Use the model's plain GPTQ release.")
    version_1 = config.text(key, "gptq") == "gptq"
    # Some modules may override the settings. Their shapes say which, so no pattern need be run.
    dynamic = config.section("dynamic")
    overrides = [dynamic.section(name).over(config.values) for name in dynamic.values]
    kinds = list(dict.fromkeys(map(_kind, [config, *overrides])))
    if any(kind.ordered for kind in kinds):
        kinds = [k.grouped(k.group, ordered=k.group is not None) for k in kinds]

    def layouts(outputs: int, inputs: int) -> Sequence[Layout]:
        return [_layout(outputs, inputs, kind, version_1) for kind in kinds]

    return Format("gptq", layouts, ("gptq", "gptq_marlin", "moe_wna16"), writes_zero_biases=True)
