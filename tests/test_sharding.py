"""Any split is planned, and together its ranks hold the model."""

import math
import random
from collections import Counter

import pytest

from benchmarks import full_size
from firstlight import plan
from firstlight.planner.partition import Ranks, partition, partition_heads, stage_layers
from firstlight.planner.sharding import Sharder
from tests.support.checkpoints import VARIANTS


@pytest.mark.parametrize(
    ("shares", "expected"),
    [
        (partition(384, 2, 128), [256, 128]),
        (partition(10944, 4, 128), [2816, 2816, 2688, 2624]),
        (partition(100, 3, 128), [100, 0, 0]),
        (partition_heads(9, 2, 3, 1), [6, 3]),
        (partition_heads(9, 4, 3, 1), [2, 1, 3, 3]),
        (partition_heads(32, 8, 8, 1), [4] * 8),
        (partition_heads(9, 3, 3, 2), [6, 3, 0]),
        (list(map(len, stage_layers(61, 4))), [15, 16, 15, 15]),
        (list(map(len, stage_layers(2, 3))), [0, 1, 1]),
    ],
)
def test_whole_units_are_partitioned(shares, expected):
    assert shares == expected


def elements(shards):
    """Of the matrices that each rank has a part of, and of those that each has a copy of."""
    counts = Counter()
    for alike in (alike for shard in shards for alike in shard.weights):
        for part in alike.weight.parts:
            is_sharded = part.split and part.split.shared_by == 1
            counts["sharded" if is_sharded else "copied"] += alike.count * math.prod(part.shape)
    return counts


@pytest.mark.parametrize("name", VARIANTS)
def test_ranks_hold_each_element_of_a_cut_matrix_once(variant, name):
    rng = random.Random(name)
    whole = plan(variant(name), quantization=rng.choice([None, "int4", "int8"])).plan
    sharder = Sharder(whole.graph, whole.binding)
    alone = elements(sharder.shards(Ranks()))
    assert alone.total() == sum(math.prod(weight.shape) for weight in whole.graph.weights)
    tied = whole.graph.opening[0].table is whole.graph.closing[-1].weight
    for _ in range(12):
        ranks = Ranks(rng.randint(1, 9), rng.randint(1, 3), rng.random() < 0.5)
        shards = sharder.shards(ranks)
        second_table = (tied and ranks.pipeline > 1) * 320 * 96
        copies = ranks.tensor
        if name == "gemma4-shared":  # each stage makes the layers' own embeddings again
            second_table, copies = (ranks.pipeline - 1) * 320 * (96 + 5 * 24), ranks.count
        assert len(shards) == ranks.count
        assert elements(shards)["sharded"] == alone["sharded"] + second_table
        assert alone["copied"] <= elements(shards)["copied"] <= alone["copied"] * copies


def test_key_heads_are_divided_until_they_must_be_copied(tmp_path):
    folder = full_size.write_config(tmp_path, full_size.QWEN2_5_7B)

    def key_heads(ranks):
        verdict = plan(folder, gpu="H100", tensor_parallel_size=ranks)
        one_head = verdict.kv_cache_tokens * 28 * 2 * 128 * 2
        return [rank.kv_cache_bytes / one_head for rank in verdict.ranks]

    assert (key_heads(1), key_heads(3), key_heads(8)) == (
        [4],
        pytest.approx([4 / 3] * 3, rel=0.03),
        [1] * 8,
    )


def test_ranks_take_turns_at_the_larger_share(tmp_path):
    """Twelve groups of an expert's inputs do not divide among eight ranks."""
    folder = full_size.write_config(tmp_path, full_size.DEEPSEEK_V2_AWQ)
    for whole in (False, True):
        verdict = plan(folder, gpu="A40", tensor_parallel_size=8, enable_expert_parallel=whole)
        sizes = [rank.weights_bytes for rank in verdict.ranks]
        assert max(sizes) < 1.02 * min(sizes)


def test_ranks_on_a_cpu_share_one_budget(tiny):
    one, four = (plan(tiny, tensor_parallel_size=n, gpu_memory_utilization=0.2) for n in (1, 4))
    assert sum(r.budget_bytes for r in four.ranks) == pytest.approx(one.ranks[0].budget_bytes)
    assert all(rank.total_bytes <= rank.budget_bytes for rank in four.ranks)
