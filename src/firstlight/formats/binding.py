"""Matches every declared weight with a stored tensor, and every stored tensor with a use."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from firstlight.checkpoint import Config, StoredTensor
from firstlight.errors import Problems, listing, refusal, show
from firstlight.formats.dense import DenseSource
from firstlight.graph.ops import Graph
from firstlight.graph.weights import DTYPE_BYTES, Part

_SAME_MODEL = "Check that config.json and the weights come from the same save."


@dataclass(frozen=True)
class Binding:
    sources: Mapping[Part, DenseSource]
    notes: tuple[str, ...]


def check_format(config: Config) -> None:
    quantization = config.section("quantization_config")
    if quantization.values:
        raise refusal(
            "unknown-format",
            "Firstlight does not read this checkpoint's quantised format",
            found=f"quant_method {show(quantization.values.get('quant_method'))}",
            expected="weights in bfloat16, float16 or float32",
            fix="Use the model's unquantised release.",
        )


def bind(graph: Graph, stored: Mapping[str, StoredTensor]) -> Binding:
    sources: dict[Part, DenseSource] = {}
    missing: list[Part] = []
    for part in (part for weight in graph.weights for part in weight.parts):
        if name := next((name for name in part.names if name in stored), None):
            sources[part] = DenseSource(stored[name])
        else:
            missing.append(part)

    used = {source.tensor.name for source in sources.values()}
    extra = [name for name in stored if name not in used]
    notes = []
    for pattern, reason in graph.unused:
        if skipped := {name for name in extra if re.fullmatch(pattern, name)}:
            notes.append(f"Not loaded, as {reason}: {listing(map(show, sorted(skipped)), 1)}.")
            extra = [name for name in extra if name not in skipped]

    problems = Problems()
    if missing:
        problems.add(
            "missing-tensor",
            "The checkpoint lacks tensors that the model needs",
            found=f"{len(missing):,} missing",
            expected=listing(f"{part.names[0]} {list(part.shape)}" for part in missing),
            fix=_SAME_MODEL,
        )
    if extra:
        problems.add(
            "unexpected-tensor",
            "The checkpoint has tensors that the model would leave out",
            found=listing(map(show, extra)),
            expected="only the tensors that config.json describes",
            fix=_SAME_MODEL,
        )
    pairs = [(part, source.tensor) for part, source in sources.items()]
    if wrong := [(part, tensor) for part, tensor in pairs if part.shape != tensor.shape]:
        problems.add(
            "tensor-shape",
            "Tensors differ in shape from what config.json describes",
            found=listing(f"{tensor.name} {list(tensor.shape)}" for _, tensor in wrong),
            expected=listing(f"{tensor.name} {list(part.shape)}" for part, tensor in wrong),
            fix=_SAME_MODEL,
        )
    if mistyped := [tensor for _, tensor in pairs if tensor.dtype not in DTYPE_BYTES]:
        problems.add(
            "tensor-type",
            "Tensors have a type that Firstlight does not read",
            found=listing(f"{tensor.name} as {tensor.dtype}" for tensor in mistyped),
            expected=", ".join(DTYPE_BYTES),
            fix="Use the model's unquantised release.",
        )
    problems.raise_any()
    return Binding(sources, tuple(notes))
