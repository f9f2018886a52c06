"""Cache groups, partial sums, and what each backend declares, on graphs alone."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

import pytest

from benchmarks import full_size
from firstlight import LLM, plan
from firstlight.checkpoint import Config
from firstlight.footprints import CpuFootprint, ReferenceFootprint
from firstlight.graph import ops
from firstlight.graph.base import BaseOp
from firstlight.graph.groups import MOST_GROUPS
from firstlight.graph.weights import Split
from firstlight.models import FAMILIES, build_graph
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.layer import Layer
from firstlight.models.mixture import Mixture
from firstlight.models.mlp import Mlp
from firstlight.models.parts import linear, matrix, vector
from firstlight.planner.partition import Ranks
from firstlight.planner.sharding import Sharder
from tests.support.runs import generate

SMALL = {"model_type": "composed", "vocab_size": 64, "hidden_size": 32}
SMALL |= {"max_position_embeddings": 64}
ATTENTION = SelfAttention(4, 2, 8, rope=None)


def graph_of(values):
    return build_graph(Config(values, Path("config.json")))


def layers_by_group(graph):
    assert all(cache.window == graph.windows[cache.group] for cache in graph.caches)
    counts = Counter(cache.group for cache in graph.caches)
    return [(window, counts[group]) for group, window in enumerate(graph.windows)]


@pytest.mark.parametrize(
    ("windows", "expected"),
    [
        ([None] * 5, [(None, 5)]),
        ([8] * 6, [(8, 6)]),
        ([8, None] * 6, [(None, 6), (8, 6)]),
        # Halving the full layers would leave their blocks half empty.
        ([None, 8] * 6 + [None], [(None, 7), (8, 6)]),
        ([8, 16, 16, None], [(None, 1), (8, 1), (16, 1), (16, 1)]),
        ([8] * 35 + [None], [(None, 1)] + [(8, 5)] * (MOST_GROUPS - 1)),
    ],
)
def test_layers_of_one_window_form_groups_of_like_size(windows, expected):
    layers = [Layer(replace(ATTENTION, window=window), Mlp(8)) for window in windows]
    assert layers_by_group(Decoder(Config(SMALL, Path()), layers).graph(())) == expected


def test_gemma_3_27b_has_two_ropes_and_seven_groups():
    graph = graph_of(full_size.GEMMA_3_27B)
    assert layers_by_group(graph) == [(None, 10)] + [(1024, 9)] * 4 + [(1024, 8)] * 2
    ropes = {op.out: op.frequencies for op in graph.opening if isinstance(op, ops.RotaryTable)}
    mixers = [op for op in graph.ops if isinstance(op, ops.Attention)]
    assert ropes[mixers[0].rotary][1] == pytest.approx(1e4 ** (-2 / 128))
    assert ropes[mixers[5].rotary][1] == pytest.approx(1e6 ** (-2 / 128) / 8)
    assert graph.max_positions == 131_072 and mixers[0].scale == 168**-0.5


def test_qwen3_5_27b_caches_only_its_full_layers():
    graph = graph_of(full_size.QWEN3_5_27B)
    assert layers_by_group(graph) == [(None, 16)] and len(graph.states) == 48
    assert sum(state.size for state in graph.states) == 144 * 2**20 + 48 * 3 * 10_240 * 4


def rank_graphs(folder, ranks):
    whole = plan(folder).plan
    sharder = Sharder(whole.graph, whole.binding)
    return [sharder.rank_graph(ranks, rank)[0] for rank in range(ranks.count)]


def test_a_norm_after_a_row_parallel_product_comes_after_the_sum(variant):
    for graph in rank_graphs(variant("gemma3"), Ranks(2)):
        assert [type(op).__name__ for op in graph.layers[0]] == [
            *("Norm", "Linear", "Attention", "Linear", "AllReduce", "Norm"),
            *("Norm", "Linear", "Linear", "AllReduce", "Norm"),
        ]


@pytest.mark.parametrize("name", ["gemma3", "qwen3-next", "deepseek-v2"])
def test_only_an_all_reduce_reads_a_partial_sum(variant, name):
    for graph in rank_graphs(variant(name), Ranks(7, 2)):
        readers = {type(op) for op in graph.ops if any(own.partial for own in op.inputs)}
        assert readers == {ops.AllReduce}
        assert graph.windows == plan(variant(name)).plan.graph.windows


@dataclass(frozen=True)
class NormedAcrossRanks:
    def ops(self, stream, layer):
        wide = ops.Buffer("wide", 64)
        return [
            linear(stream.normed, [matrix(layer / "up", 64, 32, Split("wide", 0, 1))], wide),
            ops.Norm(wide, vector(layer / "norm", 64), 1e-6, wide),
            stream.result(wide, matrix(layer / "down", 32, 64, Split("wide", 1, 1))),
        ]


@dataclass(frozen=True)
class ActivatedTooSoon:
    def ops(self, stream, layer):
        *before, output = Mlp(64).ops(stream, layer)
        return [*before, replace(output, activation="gelu")]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Layer(ATTENTION, NormedAcrossRanks()), "Norm needs another share of wide"),
        (Layer(ATTENTION, ActivatedTooSoon()), "activated before it is summed"),
        (
            Layer(
                ATTENTION, Mixture(2, 8, ops.Routing(), 1, shared=Mlp(8)), output_norms=("a", "b")
            ),
            "No norm can follow",
        ),
    ],
)
def test_a_layer_that_would_be_computed_wrongly_is_not(layer, message, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "composed", ("", lambda config: Decoder(config, [layer])))
    with pytest.raises(ValueError, match=message):
        plan(full_size.write_config(tmp_path, SMALL), tensor_parallel_size=2)


def test_the_reference_backend_declares_every_op():
    every = BaseOp.__subclasses__()
    names = {op.__name__ for op in every if op.__module__.startswith("firstlight.")}
    assert {op.__name__ for op in get_args(ops.Op)} == names <= ReferenceFootprint.features


@pytest.mark.parametrize("lacking", ["DeltaNet", "Attention.gated", "Norm.offset"])
def test_the_plan_names_what_a_backend_lacks(variant, monkeypatch, lacking):
    monkeypatch.setattr(CpuFootprint, "features", CpuFootprint.features - {lacking})
    verdict = plan(variant("qwen3.5"))
    [problem] = verdict.problems
    assert problem.code == "unsupported-op" and problem.found.endswith(f"needs {lacking}")
    assert "--backend reference" in verdict.command and plan(variant("llama2")).ok


def test_the_reference_backend_raises_on_an_op_that_it_does_not_know(tiny):
    @dataclass(frozen=True)
    class Unheard(BaseOp):
        def widths(self):
            return []

    llm = LLM(tiny, backend="reference")
    backend = llm.llm_engine.core.runner.backend
    backend._graph = replace(backend._graph, closing=(Unheard(), *backend._graph.closing))
    with pytest.raises(NotImplementedError, match="Unheard"):
        generate(llm, "a")
