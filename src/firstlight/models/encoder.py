"""The vision transformer. A family names its modules and adds the merging."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from firstlight.checkpoint import Config
from firstlight.graph import ops
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Buffer, Op
from firstlight.graph.weights import HEADS, Part, Split, Use, Weight
from firstlight.models.attention import MAX_HEAD_DIM, MAX_HEADS
from firstlight.models.mlp import read_gelu
from firstlight.models.parts import linear, matrix, stored_together, vector

CHANNELS = 3


@dataclass
class Encoder:
    config: Config
    heads_key: str
    merge: int
    side: int
    eps: float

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
        self.activation = read_gelu(config, "hidden_act")
        self.residual = Buffer("residual", self.hidden, precise=True)
        self.normed = Buffer("normed", self.hidden)
        self.rotary = Buffer("rotary", self.head_dim, precise=True)

    def folded(self, name: str, width: int | None = None, precise: bool = False) -> Buffer:
        folds = self.merge**2
        return Buffer(name, width or self.hidden * folds, precise=precise, folds=folds)

    def norm(self, module: str, x: Buffer, out: Buffer) -> Op:
        return ops.Norm(x, vector(module, x.width), self.eps, out, vector(module, x.width, "bias"))

    def linear(self, module: str, x: Buffer, out: Buffer, bias: bool = True) -> ops.Linear:
        return linear(x, [matrix(module, out.width, x.width)], out, bias=bias, use=Use.VISION)

    def block(
        self, norms: Sequence[str], qkv: Sequence[str], output: str, mlp: Sequence[str]
    ) -> tuple[Op, ...]:
        """`qkv` is three modules, or one that holds all three."""
        hidden, dim, width = self.hidden, self.head_dim, self.config.count("intermediate_size")
        inputs = [matrix(module, hidden, hidden, Split(HEADS, 0, dim)) for module in qkv]
        if len(inputs) == 1:
            inputs = stored_together(qkv[0], [(hidden, Split(HEADS, 0, dim))] * 3, hidden)

        def project(x: Buffer, parts: list[Part], out: Buffer) -> ops.Linear:
            return linear(x, parts, out, bias=True, add=out == self.residual, use=Use.VISION)

        both, attended = Buffer("qkv", 3 * hidden), Buffer("attended", hidden)
        cache, wide = KVCache(self.heads, dim, causal=False), Buffer("activated", width)
        up = project(self.normed, [matrix(mlp[0], width, hidden, Split("mlp", 0, 1))], wide)
        return (
            self.norm(norms[0], self.residual, self.normed),
            project(self.normed, inputs, both),
            ops.Attention(both, self.rotary, self.heads, cache, dim**-0.5, None, None, 0, attended),
            project(
                attended, [matrix(output, hidden, hidden, Split(HEADS, 1, dim))], self.residual
            ),
            self.norm(norms[1], self.residual, self.normed),
            replace(up, activation=self.activation),
            project(wide, [matrix(mlp[1], hidden, width, Split("mlp", 1, 1))], self.residual),
        )

    def vision(
        self,
        modules: tuple[str, str],
        frames: Sequence[int],
        theta: float | None,
        layers: Sequence[tuple[Op, ...]],
        features: Sequence[Buffer],
        placeholder: int,
    ) -> ops.VisionEncoder:
        """`modules` embed the patches and their places. Without `theta`, rope turns nothing."""
        shape = (self.hidden, CHANNELS, *frames, self.patch, self.patch)
        kernel = Part(modules[:1], "weight", shape)
        pixels, taps = Buffer("pixels", Weight((kernel,)).shape[1]), Buffer("taps", 8, precise=True)
        table = Weight((matrix(modules[1], self.side**2, self.hidden),), use=Use.POSITIONS)
        # Half of the pairs turn with the patch's row, and half with its column.
        pairs = self.head_dim // 4
        frequencies = tuple(theta ** (-i / pairs) if theta else 0.0 for i in range(pairs))
        opening = (
            linear(pixels, [kernel], self.residual, bias=True, use=Use.VISION),
            ops.Interpolate(table, taps, self.residual),
            ops.RotaryTable(frequencies * 2, (1,) * pairs + (2,) * pairs, 1.0, self.rotary),
        )
        graph = ops.Graph(opening, tuple(layers), (), 1, self.residual, max_positions=0)
        sizes = (self.patch, self.merge, self.side)
        return ops.VisionEncoder(
            graph, pixels, taps, tuple(features), *sizes, placeholder, theta is None
        )
