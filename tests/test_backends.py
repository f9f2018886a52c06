"""The kernels against the reference backend, on awkward shapes and on all that a step can carry."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from firstlight import _native
from firstlight.footprints import CpuFootprint
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Sample
from firstlight.settings import Settings
from firstlight.startup import prepare
from firstlight.worker import Worker
from tests.support.checkpoints import write_checkpoint
from tests.support.runs import random_tokens

# Logits are near 1, and each passes through a few thousand float32 roundings of 2^-24.
FLOAT32_TOLERANCE = 2.0**-24 * 2048


def plan_for(folder, **options):
    options = {"model": folder, "dtype": "float32", "max_num_seqs": 4} | options
    return prepare(Settings.read(options)).plan


def scores(worker, chunks):
    """Each row's logprobs over the whole vocabulary."""
    for chunk in chunks:
        chunk.samples = [
            Sample(i, given=0, top_logprobs=2**20) for i in range(len(chunk.token_ids))
        ]
    return np.array([np.array(d.top_logprobs)[np.argsort(d.top_ids)] for d in worker.step(chunks)])


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes(tmp_path, isa, seed):
    pick = random.Random(seed).choice
    kv_heads, group = pick([1, 3]), pick([1, 5, 7])
    write_checkpoint(
        tmp_path,
        "qwen3",
        vocab_size=pick([321, 333]),
        hidden_size=pick([7, 65, 530, 1031]),
        intermediate_size=pick([1, 17, 255, 601]),
        head_dim=pick([2, 10, 80, 100]),
        num_key_value_heads=kv_heads,
        num_attention_heads=kv_heads * group,
        attention_bias=True,
    )
    chunks = [
        Chunk(random_tokens(pick([1, 2, 3, 4, 5, 97])), 0, [[5, 2, 7, 0]]),
        Chunk(random_tokens(pick([1, 33]), seed=1), 0, [[1, 3]]),
    ]
    expected = scores(Worker(plan_for(tmp_path, backend="reference")), chunks)
    error = {
        dtype: np.abs(
            scores(Worker(plan_for(tmp_path, cpu_isa=isa, dtype=dtype)), chunks) - expected
        ).mean()
        for dtype in ("float32", "float16", "bfloat16")
    }
    assert error["float32"] < FLOAT32_TOLERANCE
    assert error["float16"] < 8 * 2.0**-11
    assert error["bfloat16"] < 8 * 2.0**-8


def test_embeddings_and_three_axis_positions(tiny, isa):
    def worker(**options):
        plan = plan_for(tiny, **options)
        spread = tuple(
            dataclasses.replace(op, axes=tuple(i % 3 for i in range(len(op.axes))))
            if isinstance(op, ops.RotaryTable)
            else op
            for op in plan.graph.opening
        )
        return Worker(
            dataclasses.replace(plan, graph=dataclasses.replace(plan.graph, opening=spread))
        )

    rng = np.random.default_rng(0)
    plain = Chunk(random_tokens(20), 0, [[0]])
    moved = dataclasses.replace(plain, positions=rng.integers(0, 50, (3, 20)).tolist())
    with_image = dataclasses.replace(
        plain, embeddings=[(4, rng.standard_normal((9, 96), np.float32))]
    )
    ours, reference = worker(cpu_isa=isa), worker(backend="reference")
    for chunk in (moved, with_image):
        assert np.abs(scores(ours, [chunk]) - scores(reference, [chunk])).max() < FLOAT32_TOLERANCE
        assert np.abs(scores(ours, [chunk]) - scores(ours, [plain])).max() > 0.1


def test_rolled_back_tokens_and_stale_nan_leave_no_trace(tiny, isa):
    plan = plan_for(tiny, cpu_isa=isa, dtype="bfloat16")
    tokens = random_tokens(42)
    expected = scores(Worker(plan), [Chunk(tokens, 0, [[0, 1]])])

    worker = Worker(plan)
    worker.backend.arenas["cache"].bytes[:] = 0xFF
    scores(worker, [Chunk(tokens[:29] + random_tokens(9, seed=1), 0, [[0, 1]])])
    again = [scores(worker, [Chunk(tokens[i : i + 1], i, [[0, 1]])])[0] for i in range(29, 42)]
    assert np.array_equal(again, expected[29:])


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([10**6], 0, [[0]]),
        Chunk([1], 32, [[0]]),
        Chunk([1], 0, [[10**6]]),
        Chunk([1] * 65, 0, [[0, 1, 2]]),
        Chunk([1], 0, [[0]], [Sample(1)]),
        Chunk([1], 0, [[0]], [Sample(0, banned=[-1])]),
        Chunk([1], 0, [[0]], embeddings=[(1, np.zeros((1, 96), np.float32))]),
    ],
)
def test_a_step_outside_the_plan_is_refused_not_run(tiny, chunk):
    with pytest.raises(ValueError):
        Worker(plan_for(tiny, max_num_batched_tokens=64)).step([chunk])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_conversions_agree_with_torch_on_every_boundary(dtype):
    device = _native.Device("scalar", np.zeros((1, 64), np.uint8))

    def convert(values, source, target):
        memory = np.zeros((len(values), device.panel), "u4" if target == "float32" else "u2")
        matrix = _native.Matrix(
            device, memory.view("u1").ravel(), 1, len(values), _native.DType[target]
        )
        _native.pack_floats(device, values[None], _native.DType[source], matrix, (0, 1, 0))
        return (
            memory.reshape(-1, 2 * device.panel)[:, :2].ravel()
            if target == "bfloat16"
            else memory[:, 0]
        )

    codes = np.arange(2**16, dtype="u2")
    wide = torch.from_numpy(codes).view(getattr(torch, dtype)).float()
    assert np.array_equal(convert(codes, dtype, "float32").view("f4"), wide, equal_nan=True)

    exact = wide[wide.isfinite()].double().sort().values
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(limit)) for limit in (-torch.inf, torch.inf)]
    values = torch.cat([ties, *near, torch.tensor([65519.9, 65520.0, 3.4e38])]).repeat(4)
    expected = values.to(getattr(torch, dtype)).view(torch.uint16)
    assert np.array_equal(convert(values.numpy(), "float32", dtype), expected)


def test_the_planner_knows_each_instruction_set(isa):
    device = _native.Device(isa, np.zeros((1, 64), np.uint8))
    assert CpuFootprint("bfloat16", isa, 1).lanes == device.lanes
