"""An MLP that sends each token to a few of many experts."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.ops import Buffer, Experts, Op, Route, Routing
from firstlight.graph.weights import ExpertWeights, FusedExperts, FusedPart, Part, Use, Weight
from firstlight.models.layer import Block, Stream, layer_count
from firstlight.models.mlp import by_width, require_silu
from firstlight.models.parts import Module, linear, matrix, vector

# In all layers together. DeepSeek-V3 has 15,000.
MAX_EXPERTS = 2**18
# The names under which transformers holds all of a layer's experts.
FUSED = ("experts.gate_up_proj", "experts.down_proj")

# Each projection, with Mixtral's older name for it.
_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def expert_count(config: Config, *keys: str) -> int:
    """The first of `keys` that the config has; transformers renames it from version to version."""
    key = next((key for key in keys if key in config), keys[0])
    return config.count(key, high=MAX_EXPERTS // layer_count(config))


@dataclass(frozen=True)
class Mixture:
    experts: int
    width: int
    routing: Routing
    top_k: int
    corrects_scores: bool = False
    shared: Block | None = None  # which every token passes through as well
    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    # How its publisher stores the experts: fused under these names, or apart under Mixtral's.
    fused_as: tuple[str, ...] = ()
    is_transposed: bool = False
    has_older_names: bool = False

    @classmethod
    def of(
        cls, config: Config, experts: int, width: int, routing: Routing, **options: Any
    ) -> Mixture:
        require_silu(config)
        choosable = experts // routing.groups * routing.kept_groups
        top_k = config.count("num_experts_per_tok", high=choosable)
        return cls(experts, width, routing, top_k, **options)

    def ops(self, stream: Stream, layer: Module) -> list[Op]:
        block, pairs = layer / self.blocks, (FUSED, ("input_linear", "output_linear"))
        names = tuple((f"{own}.{up}", f"{own}.{down}") for own in block for up, down in pairs)
        published = tuple(f"{block[0]}.{name}" for name in self.fused_as)
        sizes = (self.experts, self.width, stream.hidden)
        fused = FusedExperts(names, *sizes, published, self.is_transposed)
        routed = self.routed("routed", stream, block / self.routers, block / "experts.0", fused)
        return routed + (self.shared.ops(stream, layer) if self.shared else [])

    def routed(
        self, name: str, stream: Stream, router: Module, first: Module, fused: FusedExperts | None
    ) -> list[Op]:
        """`first` is the first expert, and `name` sets its buffers apart from other mixtures'."""
        count, width, top_k = self.experts, self.width, self.top_k

        def part(name: str, shape: tuple[int, int], axis: int, first_row: int = 0) -> Part:
            spellings = (name, _PROJECTIONS[name])[:: -1 if self.has_older_names else 1]
            place = FusedPart(fused, 0, axis == 1, first_row) if fused else None
            return replace(matrix(first / spellings, *shape, by_width(width, axis)), fused=place)

        up = (width, stream.hidden)
        gate_up = Weight((part("gate_proj", up, 0), part("up_proj", up, 0, width)), gated=True)
        down = Weight((part("down_proj", up[::-1], 1),))
        weights = ExpertWeights(gate_up, count), ExpertWeights(down, count)
        bias = vector(router, count, "e_score_correction_bias") if self.corrects_scores else None
        logits = Buffer(f"{name} logits", count, precise=True)
        routes = Buffer(f"{name} routes", 2 * top_k, precise=True)
        hidden = Buffer(f"{name} gated", width, rows_per_token=top_k)
        results = Buffer(f"{name} results", stream.hidden, rows_per_token=top_k, precise=True)
        return [
            linear(stream.normed, [matrix(router, count, stream.hidden)], logits, use=Use.ROUTER),
            Route(
                logits, replace(self.routing, scale=self.routing.scale * stream.scale), bias, routes
            ),
            Experts(stream.normed, routes, *weights, hidden, results, stream.out, count),
        ]


@dataclass(frozen=True)
class GatedExpert:
    """A shared expert behind a sigmoid, which is a mixture of one."""

    width: int

    def ops(self, stream: Stream, layer: Module) -> list[Op]:
        gate, expert = layer / "mlp.shared_expert_gate", layer / "mlp.shared_expert"
        alone = Mixture(1, self.width, Routing(sigmoid=True), top_k=1)
        return alone.routed("shared", stream, gate, expert, None)
