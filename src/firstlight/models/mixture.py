"""A decoder whose layers send each token to a few of many experts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Buffer, Experts, Linear, Op, Route, Routing
from firstlight.graph.weights import (
    ExpertWeights,
    FusedExperts,
    FusedPart,
    Part,
    Split,
    Use,
    Weight,
)
from firstlight.models.decoder import Decoder, layer_count

# In all layers together. DeepSeek-V3 has 15,000.
MAX_EXPERTS = 2**18

# Each projection, with Mixtral's older name for it.
_PROJECTIONS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}


def expert_count(config: Config, *keys: str) -> int:
    """The first of `keys` that the config has; transformers renames it from version to version."""
    key = next((key for key in keys if key in config), keys[0])
    return config.count(key, high=MAX_EXPERTS // layer_count(config))


@dataclass(kw_only=True)
class MixtureDecoder(Decoder):
    experts: int
    expert_width: int
    routing: Routing
    blocks: tuple[str, ...] = ("mlp",)
    routers: tuple[str, ...] = ("gate",)
    # How its publisher stores the experts: fused under these names, or apart under Mixtral's.
    fused_as: tuple[str, ...] = ()
    is_transposed: bool = False
    has_older_names: bool = False

    def is_sparse(self, layer: int) -> bool:
        return True

    def feed_forward(self, prefix: str, layer: int) -> list[Op]:
        if not self.is_sparse(layer):
            return super().feed_forward(prefix, layer)
        blocks = [f"{prefix}.{block}" for block in self.blocks]
        pairs = [("experts.gate_up_proj", "experts.down_proj"), ("input_linear", "output_linear")]
        names = tuple(
            (f"{block}.{up}", f"{block}.{down}") for block in blocks for up, down in pairs
        )
        published = tuple(f"{blocks[0]}.{name}" for name in self.fused_as)
        sizes = (self.experts, self.expert_width, self.hidden)
        fused = FusedExperts(names, *sizes, published, self.is_transposed)
        first = [f"{block}.experts.0" for block in blocks]
        experts = self.expert_weights(first, self.expert_width, fused)
        routers = tuple(f"{block}.{router}" for block in blocks for router in self.routers)
        top_k = self.config.count("num_experts_per_tok", high=self.choosable_experts())
        routing = replace(self.routing, scale=self.routing.scale * self.residual_scale)
        return self.mixture("routed", routers, routing, top_k, experts, self.router_bias(blocks[0]))

    def choosable_experts(self) -> int:
        return self.experts // self.routing.groups * self.routing.kept_groups

    def router_bias(self, block: str) -> Weight | None:
        return None

    def expert_weights(
        self, modules: list[str], width: int, fused: FusedExperts | None = None
    ) -> tuple[ExpertWeights, ExpertWeights]:
        """The gate_up and the down of `fused`'s experts, or of a lone one."""

        def part(name: str, shape: tuple[int, int], axis: int, first_row: int = 0) -> Part:
            spellings = (name, _PROJECTIONS[name])[:: -1 if self.has_older_names else 1]
            names = tuple(f"{m}.{own}" for m in modules for own in spellings)
            place = FusedPart(fused, 0, axis == 1, first_row) if fused else None
            return Part(names, "weight", shape, Split(f"mlp of {width}", axis, 1), place)

        up = (width, self.hidden)
        gate_up = Weight((part("gate_proj", up, 0), part("up_proj", up, 0, width)), gated=True)
        down, count = Weight((part("down_proj", up[::-1], 1),)), fused.count if fused else 1
        return ExpertWeights(gate_up, count), ExpertWeights(down, count)

    def mixture(
        self,
        name: str,
        routers: tuple[str, ...],
        routing: Routing,
        top_k: int,
        experts: tuple[ExpertWeights, ExpertWeights],
        bias: Weight | None = None,
    ) -> list[Op]:
        gate_up, down = experts
        router = Weight((Part(routers, "weight", (len(down), self.hidden)),), use=Use.ROUTER)
        logits = Buffer(f"{name} logits", len(down), precise=True)
        routes = Buffer(f"{name} routes", 2 * top_k, precise=True)
        hidden = Buffer(f"{name} gated", down[0].shape[1], rows_per_token=top_k)
        results = Buffer(f"{name} results", self.hidden, rows_per_token=top_k, precise=True)
        return [
            Linear(self.normed, router, None, logits),
            Route(logits, routing, bias, routes),
            Experts(self.normed, routes, gate_up, down, hidden, results, self.residual, len(down)),
        ]
