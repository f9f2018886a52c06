"""Matches every declared weight with stored tensors, and every stored tensor with a use."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from firstlight.checkpoint import StoredTensor
from firstlight.errors import Problems, listing, show
from firstlight.formats.layout import Format, Source
from firstlight.formats.matching import Matcher
from firstlight.formats.planned_kinds import planned_kind
from firstlight.graph.kinds import Dense, Kind
from firstlight.graph.ops import Graph
from firstlight.graph.weights import Part, Use, Weight

_SAME_SAVE = "Check that config.json and the weights come from the same save."
_WHAT = {
    "missing-tensor": "The checkpoint lacks tensors that the model needs",
    "tensor-shape": "Tensors differ in shape from what config.json describes",
    "tensor-type": "Tensors differ in type from what config.json describes",
}
# What quantisers store for engines that round activations or the cache as they calibrated them.
_CALIBRATION = (
    (r".*\.(input_scale|input_zero_point|activation_scale)", "activations need no stored scale"),
    (r".*\.self_attn\.(attn\.|[kv]_proj\.)?(k|v|kv)_scale", "the cache is not scaled"),
)


@dataclass(frozen=True)
class Binding:
    dtype: str
    sources: Mapping[Part, Source]
    kinds: Mapping[Weight, Kind]
    # Stored, though the model has no such tensor. That is harmless only if they are all zeros.
    zero_tensors: tuple[StoredTensor, ...]
    notes: tuple[str, ...]

    @property
    def reading_bytes(self) -> int:
        return max(self.sources[p].reading_bytes(w) for w in self.kinds for p in w.parts)


def bind(
    graph: Graph,
    stored: Mapping[str, StoredTensor],
    stored_format: Format,
    dtype: str = "auto",
    quantization: str | None = None,
) -> Binding:
    matcher = Matcher(stored, stored_format)
    found = {part: matcher.source(part) for weight in graph.weights for part in weight.parts}
    sources = {part: source for part, source in found.items() if source}

    extra = [name for name in stored if name not in matcher.used]
    zeros = []
    if stored_format.writes_zero_biases:
        zeros = [name for name in extra if re.sub(r"\.bias$", ".qweight", name) in matcher.used]
    notes = [f"{len(zeros):,} stored biases will be checked to be zero."] if zeros else []
    skipped = set(zeros)
    for pattern, reason in (*graph.unused, *_CALIBRATION):
        if names := [n for n in extra if n not in skipped and re.fullmatch(pattern, n)]:
            notes.append(f"Not loaded, as {reason}: {listing(map(show, names), 1)}.")
            skipped.update(names)
    _raise_mismatches(matcher, [name for name in extra if name not in skipped])

    stored_types = _stored_types(graph, sources)
    at_load = quantization if stored_format.name == "unquantised" else None
    if dtype == "auto":
        # Some quantisers leave the rest in float32, which would double the cache to no purpose.
        quantized = at_load or stored_format.name != "unquantised"
        dtype = "bfloat16" if quantized and stored_types[0] == "float32" else stored_types[0]
    kinds, widened = {}, []
    for weight in graph.weights:
        stored_kinds = [sources[part].layout.kind for part in weight.parts]
        kind = kinds[weight] = planned_kind(weight, stored_kinds, dtype, at_load)
        if isinstance(kind, Dense) and not all(isinstance(k, Dense) for k in stored_kinds):
            widened.append(sources[weight.parts[0]].name)
    if widened:
        notes.append(f"Widened, as their use needs floats: {listing(widened, 1)}.")
    if at_load:
        notes.append(f"Weights are quantised to {at_load} as they load.")
    elif lossy := [kind for kind in stored_types if dtype not in (kind, "float32")]:
        notes.append(f"Weights stored as {' and '.join(lossy)} are rounded to {dtype}.")
    return Binding(dtype, sources, kinds, tuple(stored[name] for name in zeros), tuple(notes))


def _stored_types(graph: Graph, sources: Mapping[Part, Source]) -> list[str]:
    """The plain matrices' types, commonest first. The config's own word for this is often stale."""
    sizes: Counter[str] = Counter()
    for weight in graph.weights:
        for source in (sources[part] for part in weight.parts):
            if (
                weight.is_matrix
                and weight.use is not Use.ROUTER
                and isinstance(source.layout.kind, Dense)
            ):
                sizes[source.tensors["weight"].dtype] += source.rows * source.depth
    return [dtype for dtype, _ in sizes.most_common()] or ["bfloat16"]


def _raise_mismatches(matcher: Matcher, extra: list[str]) -> None:
    problems = Problems()
    for code, pairs in matcher.mismatches.items():
        found, expected = map(listing, zip(*pairs, strict=True))
        problems.add(code, _WHAT[code], found=found, expected=expected, fix=_SAME_SAVE)
    if extra:
        problems.add(
            "unexpected-tensor",
            "The checkpoint has tensors that the model would leave out",
            found=listing(map(show, extra)),
            expected="only the tensors that config.json describes",
            fix=_SAME_SAVE,
        )
    problems.raise_any()
