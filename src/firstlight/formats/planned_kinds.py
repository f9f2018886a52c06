"""The kind in which each weight is held, given how its parts are stored."""

from __future__ import annotations

import math
from collections.abc import Sequence

from firstlight.graph.kinds import Dense, Float8, GroupedInt, Kind
from firstlight.graph.weights import Use, Weight

_INT8 = GroupedInt(8, 64)
# For each value of --quantization: the kind for layers, and for the vocabulary's matrices. Errors
# in those reach the logits undamped, so they keep more bits.
AT_LOAD: dict[str, tuple[Kind, Kind | None]] = {
    "int8": (_INT8, _INT8),
    "int4": (GroupedInt(4, 32), _INT8),
    "fp8": (Float8(None), None),
}


def planned_kind(weight: Weight, stored: Sequence[Kind], dtype: str, at_load: str | None) -> Kind:
    if not weight.is_matrix or weight.use is Use.ROUTER:
        return Dense("float32")
    if weight.absorbed or weight.use is Use.POSITIONS:
        return Dense(dtype)  # it is summed along the axis that groups do not follow
    if at_load and weight.use is not Use.TOWER:
        layers, vocabulary = AT_LOAD[at_load]
        return (layers if weight.use is Use.LAYER else vocabulary) or Dense(dtype)
    integers = [kind for kind in stored if isinstance(kind, GroupedInt)]
    floats = [kind for kind in stored if isinstance(kind, Float8)]
    # Parts that differ share the narrowest kind that holds each of them exactly.
    group = math.gcd(*(kind.group or 0 for kind in stored if not isinstance(kind, Dense))) or None
    looked_up = weight.use is Use.TABLE
    if len(floats) == len(stored) and not looked_up:
        return Float8(group)
    if len(integers) == len(stored):
        if not any(kind.ordered for kind in integers):
            return GroupedInt(max(kind.bits for kind in integers), group)
        if len(set(integers)) == 1 and not looked_up:
            return integers[0]
    return Dense(dtype)
