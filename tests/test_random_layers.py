"""Models composed at random from every kind of block agree on all backends, split and unsplit."""

import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from firstlight import _native, plan
from firstlight.backends.cpu import program as cpu
from firstlight.backends.cuda import program as cuda
from firstlight.checkpoint import Config, locate
from firstlight.comm.links import CpuLinks, Descriptors, GpuLinks
from firstlight.footprints.links import exchange_bytes
from firstlight.graph.batch import Chunk, Sample
from firstlight.graph.ops import Linear, Routing
from firstlight.models import FAMILIES, build_graph
from firstlight.models.attention import SelfAttention
from firstlight.models.decoder import Decoder
from firstlight.models.deepseek import LatentSelfAttention
from firstlight.models.delta_net import GatedDeltaNet
from firstlight.models.layer import Layer
from firstlight.models.mixture import GatedExpert, Mixture
from firstlight.models.mlp import Mlp
from firstlight.models.rope import RopeStyle, read_rope
from firstlight.planner.assignment import Assignment
from firstlight.planner.partition import Ranks
from firstlight.worker.worker import Worker
from tests.support.checkpoints import VOCAB, add_tokenizer
from tests.support.matrix import cases
from tests.support.runs import random_tokens

# Three times the worst that rounding does to a logprob over these seeds, in float32 and float16.
TOLERANCES = {"reference": 1e-4, "cpu": 1e-4, "cuda": 0.03}


def random_decoder(config):
    rng = random.Random(config.values["seed"])
    pick = rng.choice

    def coin():
        return rng.random() < 0.5

    def rope(size):
        return read_rope(config, size, RopeStyle(pick([100.0, 1e4]), share=pick([0.5, 1.0])))

    def attention():
        keys, size = pick([1, 2, 3]), pick([16, 24, 32])
        turned, window = pick([None, rope(size), rope(size)]), pick([None, 9, 33])
        sizes = (keys * pick([1, 2]), keys, size, turned, window, pick([None, 0.3]))
        return SelfAttention(*sizes, coin(), coin(), coin(), coin())

    def latent():
        return LatentSelfAttention(pick([2, 3]), 32, pick([None, 24]), 16, 16, rope(16), 1, coin())

    def delta_net():
        keys, dims = pick([1, 2, 3]), (pick([16, 24]), pick([16, 32]))
        return GatedDeltaNet(keys, keys * pick([1, 2, 3]), *dims, pick([2, 4]), coin())

    def mlp(name="mlp"):
        return Mlp(pick([16, 40, 72]), coin(), pick([None, "gelu", "gelu_tanh"]), name)

    def mixture():
        shared = pick([None, GatedExpert(24), mlp("mlp.shared")])
        return Mixture(pick([3, 5]), 32, Routing(coin(), coin()), 2, coin(), shared)

    def layer(mixer):
        if coin():
            return Layer(mixer(), mlp(), output_norms=("after_mixer", "after_mlp"))
        return Layer(mixer(), pick([mlp, mixture])())

    mixers = rng.sample([attention, attention, attention, latent, delta_net, delta_net], 4)
    return Decoder(config, list(map(layer, mixers)), norm_offset=pick([0.0, 1.0]))


@pytest.fixture
def composed(seed, tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "composed", ("Composed", random_decoder))
    config = {"model_type": "composed", "seed": seed, "vocab_size": VOCAB, "hidden_size": 48}
    config["max_position_embeddings"] = 128
    (tmp_path / "config.json").write_text(json.dumps(config))
    rng, tensors = np.random.default_rng(seed), {}
    for weight in build_graph(Config(config, tmp_path)).weights:
        for part in weight.parts:
            shape = part.whole_shape
            mean = {"A_log": -2, "weight": 0.5}.get(part.leaf, 0) * (len(shape) == 1)
            spread = shape[-1] ** -0.5 if len(shape) > 1 else 0.2
            tensors[part.name] = rng.normal(mean, spread, shape).astype("f2")
    save_file(tensors, tmp_path / "model.safetensors")
    return add_tokenizer(tmp_path)


class ThreadGroup:
    """One rank's view of NCCL. Ranks run in turns, as Triton's interpreter has global state."""

    def __init__(self, rank, turn, barrier, offers):
        self._rank, self._turn, self._barrier, self._offers = rank, turn, barrier, offers

    def _meet(self):
        self._turn.release()
        try:
            self._barrier.wait()
        finally:
            self._turn.acquire()

    def _everyones(self, own):
        self._offers[self._rank] = own.clone()
        self._meet()
        found = list(self._offers)
        self._meet()
        return found

    def sum(self, rows):
        rows.copy_(sum(self._everyones(rows)))

    def gather(self, own, whole):
        whole.copy_(torch.cat(self._everyones(own)))


def steps(groups):
    """Two sequences. One is cut past a block's end, and goes back to a state saved before it."""

    def chunk(sequence, start, end, state, saves):
        tables = [[4 * group + 2 * sequence + n for n in (1, 0)] for group in range(groups)]
        tokens = random_tokens(64, sequence)
        samples = [
            Sample(n - start, given=tokens[n + 1], top_logprobs=0) for n in range(start, end)
        ]
        return Chunk(tokens[start:end], start, tables, samples, state=state, saves=saves)

    return [
        [chunk(0, 0, 37, None, [(34, 2), (37, 0)]), chunk(1, 0, 2, None, [(2, 1)])],
        [chunk(1, 2, 3, 1, [(1, 1)]), chunk(0, 34, 44, 2, [(10, 0)])],
        [chunk(0, 44, 45, 0, [(1, 0)]), chunk(1, 3, 4, 1, [])],
    ]


def logprobs(folder, backend, count, whole_experts=False):
    """The ranks are threads, since another process would not know the family."""
    options = {"tensor_parallel_size": count, "enable_expert_parallel": whole_experts}
    options |= {"dtype": "float16"} if backend == "cuda" else {"dtype": "float32"}
    options |= {"cpu_threads": 1} if backend == "cpu" else {}
    verdict = plan(folder, backend=backend, max_num_seqs=2, max_num_batched_tokens=64, **options)
    assert verdict.ok, verdict.problems
    whole, turn = verdict.plan, threading.Lock()
    meeting = threading.Barrier(count, timeout=120), [None] * count
    shared = np.zeros(exchange_bytes(whole.graph, count), np.uint8)

    def worker(rank):
        own = Assignment.of(whole, rank).rank_plan(locate(str(folder), None))
        assert own.graph.features <= own.footprint.features
        own = replace(own, memory=replace(own.memory, blocks=32, states=3))
        if count == 1:
            return Worker(own)
        if backend == "cuda":
            return Worker(own, GpuLinks(Ranks(count), rank, ThreadGroup(rank, turn, *meeting)))
        links = CpuLinks(Ranks(), 0, 0, Descriptors(), None)
        links.exchange = _native.Exchange(shared, count, rank, None)
        return Worker(own, links)

    def run(worker):
        with turn if backend == "cuda" else nullcontext():
            every = steps(len(whole.graph.windows))
            return [sampled.logprob for chunks in every for sampled in worker.step(chunks)]

    with ThreadPoolExecutor(count) as threads:
        return np.array(next(threads.map(run, list(map(worker, range(count))))))


def check(folder, seed, *backends):
    truth = logprobs(folder, "reference", 1)
    assert truth.std() > 0.2 and np.allclose(truth[34:37], truth[40:43], atol=1e-4)
    for backend in backends:
        for count in (1, 2 + seed % 3):
            errors = np.abs(logprobs(folder, backend, count, whole_experts=seed % 2 > 0) - truth)
            # A 16-bit rounding may tip a tie between experts, which spoils a few positions.
            share = 80 if backend == "cuda" else 100
            assert np.percentile(errors, share) < TOLERANCES[backend], (backend, count)


@pytest.mark.parametrize("seed", cases(range(40), quick=range(8)))
def test_every_backend_agrees_under_any_split(composed, seed, old_gpu):
    check(composed, seed, "reference", "cpu", "cuda")


@pytest.mark.parametrize("seed", [0])
@pytest.mark.parametrize(("backend", "program"), [("cpu", cpu), ("cuda", cuda)])
def test_a_backend_that_ignores_a_field_disagrees(
    composed, seed, old_gpu, monkeypatch, backend, program
):
    name = "_add" if backend == "cpu" else "_run"
    sound = getattr(program.Program, name)

    def faulty(self, op, *rest):
        return sound(self, replace(op, bias=None) if isinstance(op, Linear) else op, *rest)

    monkeypatch.setattr(program.Program, name, faulty)
    with pytest.raises(AssertionError, match=backend):
        check(composed, seed, backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(6))
def test_the_triton_kernels_agree(composed, seed):
    check(composed, seed, "cuda")
