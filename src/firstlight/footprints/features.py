"""The ops and options that backends implement, by the names of `BaseOp.features`."""

from __future__ import annotations


def features(**options_by_op: str) -> frozenset[str]:
    """`features(Norm="bias add")` is Norm, Norm.bias and Norm.add."""
    named = (f"{op}.{own}" for op, options in options_by_op.items() for own in options.split())
    return frozenset((*options_by_op, *named))


# Something new goes first into the `features` of the footprints whose backends have it.
COMMON_FEATURES = features(
    Embed="scale first",
    RotaryTable="",
    Norm="bias offset add",
    Linear="add scale activation=gelu activation=gelu_tanh gated=silu gated=gelu gated=gelu_tanh",
    Interpolate="",
    Fold="",
    Inject="",
    Attention="norm_offset gated window causal group",
    LatentAttention="group",
    DeltaNet="",
    Route="sigmoid normalize scale groups kept_groups group_best",
    Experts="",
    AllReduce="",
    KeepSampled="",
    Logits="scale ends",
)
