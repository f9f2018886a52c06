"""The vision transformer. A family names its modules and adds the merging."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph import ops
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Buffer, Op
from firstlight.graph.weights import HEADS, Part, Split, Use, Weight
from firstlight.models.attention import MAX_HEAD_DIM, MAX_HEADS
from firstlight.models.mlp import read_gelu
from firstlight.models.parts import Module, linear, matrix, stored_together, vector

CHANNELS = 3


@dataclass
class Encoder:
    """It has layer norms and a plain MLP, or if it `is_gated`, RMS norms and a gated MLP."""

    config: Config
    heads_key: str
    merge: int
    eps: float
    is_gated: bool = False
    bias: bool = True
    activation_key: str = "hidden_act"

    def __post_init__(self) -> None:
        config = self.config
        self.hidden, self.patch = config.count("hidden_size"), config.count("patch_size", high=256)
        self.heads = config.count(self.heads_key, high=MAX_HEADS)
        self.head_dim = self.hidden // self.heads
        if self.hidden % (4 * self.heads) or self.head_dim > MAX_HEAD_DIM:
            expected = f"heads whose size is a multiple of 4, up to {MAX_HEAD_DIM}"
            raise config.refuse(self.heads_key, expected)
        for key in ("in_channels", "num_channels"):
            config.count(key, CHANNELS, low=CHANNELS, high=CHANNELS)
        is_silu = self.is_gated and config.text(self.activation_key, "") == "silu"
        self.activation = None if is_silu else read_gelu(config, self.activation_key)
        self.residual = Buffer("residual", self.hidden, precise=True)
        self.normed = Buffer("normed", self.hidden)
        self.rotary = Buffer("rotary", self.head_dim, precise=True)

    def folded(self, name: str, width: int | None = None, precise: bool = False) -> Buffer:
        folds = self.merge**2
        return Buffer(name, width or self.hidden * folds, precise=precise, folds=folds)

    def norm(self, module: Module, x: Buffer, out: Buffer) -> ops.Norm:
        bias = None if self.is_gated else vector(module, x.width, "bias")
        return ops.Norm(x, vector(module, x.width), self.eps, out, bias)

    def linear(self, module: Module, x: Buffer, out: Buffer, bias: bool = True) -> ops.Linear:
        return linear(x, [matrix(module, out.width, x.width)], out, bias=bias, use=Use.VISION)

    def convolution(self, module: Module, *frames: int, bias: bool = True) -> ops.Linear:
        """Embeds the patches."""
        kernel = Part(module, "weight", (self.hidden, CHANNELS, *frames, self.patch, self.patch))
        pixels = Buffer("pixels", Weight((kernel,)).shape[1])
        return linear(pixels, [kernel], self.residual, bias=bias, use=Use.VISION)

    def places(self, table: Part, taps: int = 4) -> ops.Interpolate:
        """Adds to each patch a blend of so many of the table's rows."""
        blend = Buffer("taps", 2 * taps, precise=True)
        return ops.Interpolate(Weight((table,), use=Use.POSITIONS), blend, self.residual)

    def frequencies(self, theta: float, count: int) -> tuple[float, ...]:
        """`theta` is the family's default."""
        rope = self.config.section("rope_parameters")
        if rope.text("rope_type", "axial") not in ("axial", "default"):
            raise rope.refuse("rope_type", "axial")
        theta = rope.number("rope_theta", self.config.number("rope_theta", theta))
        return tuple(theta ** (-i / count) for i in range(count))

    def rope(self, frequencies: Sequence[float], axes: tuple[int, int] = (1, 2)) -> Op:
        """Half of the pairs turn with the patch's row (axis 1), and half with its column."""
        by_pair = tuple(axis for axis in axes for _ in range(self.head_dim // 4))
        return ops.RotaryTable(tuple(frequencies), by_pair, 1.0, self.rotary)

    def attention(self, in_windows: bool = False) -> ops.Attention:
        both, attended = Buffer("qkv", 3 * self.hidden), Buffer("attended", self.hidden)
        cache = KVCache(self.heads, self.head_dim, causal=False, sees_spans=in_windows)
        scale = self.head_dim**-0.5
        return ops.Attention(both, self.rotary, self.heads, cache, scale, None, None, 0, attended)

    def block(
        self,
        layer: Module,
        norms: Sequence[str],
        qkv: Sequence[str],
        output: str,
        mlp: Sequence[str],
        in_windows: bool = False,
    ) -> tuple[Op, ...]:
        """`qkv` is three modules, or one that holds all three."""
        hidden, dim, width = self.hidden, self.head_dim, self.config.count("intermediate_size")
        inputs = [matrix(layer / name, hidden, hidden, Split(HEADS, 0, dim)) for name in qkv]
        if len(inputs) == 1:
            inputs = stored_together(layer / qkv[0], [(hidden, Split(HEADS, 0, dim))] * 3, hidden)
        ups = [matrix(layer / name, width, hidden, Split("mlp", 0, 1)) for name in mlp[:-1]]

        def project(x: Buffer, parts: list[Part], out: Buffer, gated: bool = False) -> ops.Linear:
            adds = out == self.residual
            return linear(x, parts, out, bias=self.bias, gated=gated, add=adds, use=Use.VISION)

        attention, wide = self.attention(in_windows), Buffer("activated", width)
        mixing = matrix(layer / output, hidden, hidden, Split(HEADS, 1, dim))
        down = matrix(layer / mlp[-1], hidden, width, Split("mlp", 1, 1))
        return (
            self.norm(layer / norms[0], self.residual, self.normed),
            project(self.normed, inputs, attention.qkv),
            attention,
            project(attention.out, [mixing], self.residual),
            self.norm(layer / norms[1], self.residual, self.normed),
            replace(project(self.normed, ups, wide, self.is_gated), activation=self.activation),
            project(wide, [down], self.residual),
        )

    def vision(
        self,
        opening: Sequence[Op],
        layers: Sequence[tuple[Op, ...]],
        features: Sequence[Buffer],
        processor: ops.Processor,
        placeholder: int,
        **options: Any,
    ) -> ops.VisionEncoder:
        graph = ops.Graph(tuple(opening), tuple(layers), (), 1, self.residual, max_positions=0)
        taps = next((op.taps for op in opening if isinstance(op, ops.Interpolate)), None)
        given = (opening[0].inputs[0], taps, tuple(features), self.patch, self.merge)
        return ops.VisionEncoder(graph, *given, processor, placeholder, **options)
