"""The gated MLP."""

from __future__ import annotations

from dataclasses import dataclass, replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Activation, Buffer, Op
from firstlight.graph.weights import Split
from firstlight.models.layer import Stream
from firstlight.models.parts import Module, linear, matrix

_GELUS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
}


def read_gelu(config: Config, key: str) -> Activation:
    if (named := config.text(key, "gelu_pytorch_tanh")) not in _GELUS:
        raise config.refuse(key, ", ".join(_GELUS))
    return _GELUS[named]


def require_silu(config: Config, key: str = "hidden_act") -> None:
    if config.text(key, "silu") not in ("silu", "swish"):
        raise config.refuse(key, "silu", "Choose a model that uses it.")


def by_width(width: int, axis: int) -> Split:
    """All of a layer's MLPs and experts of one width are sharded alike."""
    return Split(f"mlp of {width}", axis, 1)


@dataclass(frozen=True)
class Mlp:
    width: int
    bias: bool = False
    activation: Activation | None = None  # None is SiLU
    name: str = "mlp"

    @classmethod
    def of(cls, config: Config, bias: bool = False) -> Mlp:
        require_silu(config)
        return cls(config.count("intermediate_size"), bias)

    def ops(self, stream: Stream, layer: Module) -> list[Op]:
        module, width, gated = layer / self.name, self.width, Buffer("gated", self.width)
        inputs = [
            matrix(module / name, width, stream.hidden, by_width(width, 0))
            for name in ("gate_proj", "up_proj")
        ]
        up = linear(stream.normed, inputs, gated, bias=self.bias, gated=True)
        output = matrix(module / "down_proj", stream.hidden, width, by_width(width, 1))
        return [replace(up, activation=self.activation), stream.result(gated, output, self.bias)]
