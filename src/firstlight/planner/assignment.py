"""One rank's part of a plan: as plain data that can be sent, and made whole again on arrival."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from firstlight.checkpoint import read_json
from firstlight.checkpoint.source import Source
from firstlight.footprints import CpuFootprint, Footprint, ReferenceFootprint
from firstlight.formats import Binding, bind, match, read_format, read_quantization
from firstlight.graph.adapters import AdapterSlots
from firstlight.graph.ops import Graph
from firstlight.models import build_graph, without_tower
from firstlight.planner.dealing import Ranks
from firstlight.planner.memory import Memory
from firstlight.planner.plan import Plan
from firstlight.planner.sharding import Dealer


@dataclass(frozen=True)
class RankPlan:
    """The fields of a `Plan` that a worker reads, cut to its share."""

    graph: Graph
    binding: Binding
    footprint: Footprint
    memory: Memory
    adapter_slots: AdapterSlots | None
    whole_graph: Graph


@dataclass(frozen=True)
class Assignment:
    """Every size in it was fixed by the planner. Only the graph is derived again."""

    rank: int
    ranks: Ranks
    overrides: dict[str, Any]
    dtype: str
    quantization: str | None
    cache_dtype: str
    isa: str | None  # None for the reference backend
    threads: int
    quantize_activations: bool
    memory: Memory
    adapter_slots: AdapterSlots | None

    @classmethod
    def of(cls, plan: Plan, rank: int) -> Assignment:
        settings, footprint = plan.settings, plan.fit.footprints[rank]
        return cls(
            rank,
            plan.ranks,
            dict(settings.hf_overrides or {}),
            plan.binding.dtype,
            settings.quantization,
            footprint.cache_dtype,
            footprint.isa if isinstance(footprint, CpuFootprint) else None,
            footprint.threads,
            settings.quantize_activations,
            plan.fit.ranks[rank],
            plan.adapter_slots,
        )

    def rank_plan(self, source: Source) -> RankPlan:
        config = read_json(source.folder / "config.json").overridden(self.overrides)
        stored = source.read_headers()
        whole = without_tower(build_graph(config, stored))
        contents = match(whole, stored, read_format(read_quantization(source.folder, config)))
        dealer = Dealer(whole, bind(contents, self.dtype, self.quantization))
        footprint: Footprint = ReferenceFootprint(self.cache_dtype, self.threads)
        if self.isa:
            footprint = CpuFootprint(
                self.cache_dtype, self.isa, self.threads, self.quantize_activations
            )
        graph, binding = dealer.rank_graph(self.ranks, self.rank)
        return RankPlan(graph, binding, footprint, self.memory, self.adapter_slots, whole)
