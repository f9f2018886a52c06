"""The CPU's gated delta net against a NumPy statement of `ops.DeltaNet`."""

import random
from dataclasses import asdict

import numpy as np
import pytest

from firstlight.graph.cache import RecurrentState
from tests.support.kernels import (
    assert_close,
    buffer,
    chunk,
    device_for,
    normed,
    program_of,
    sigmoid,
)

EPS, TOKENS, SLOTS = 1e-5, 40, 12
SHAPES = [
    RecurrentState(key_heads=2, value_heads=4, key_dim=128, value_dim=128, taps=4),
    RecurrentState(key_heads=2, value_heads=6, key_dim=7, value_dim=5, taps=3),
    RecurrentState(key_heads=3, value_heads=3, key_dim=20, value_dim=75, taps=1),
]


class Net:
    """Random weights, and the inputs of two sequences."""

    def __init__(self, state, isa, threads=1, interleaved=False):
        rng = np.random.default_rng(0)
        self.state, self.interleaved, heads = state, interleaved, state.value_heads

        def normal(*shape):
            return rng.standard_normal(shape, np.float32)

        dims = [(state.key_heads, state.key_dim)] * 2 + [(heads, state.value_dim)] * 2
        self.parts = [normal(2, TOKENS, *own) for own in [*dims, (heads,), (heads,)]]
        self.parts[5][:, 9] = 200  # a decay that underflows, from a softplus that could overflow
        self.fields = {f"state.{name}": value for name, value in asdict(state).items()} | {
            "qkvz": buffer(state.channels + heads * state.value_dim),
            "ba": buffer(2 * heads),
            "out": buffer(heads * state.value_dim),
            "slots": np.full((SLOTS, state.size), 0xFF, np.uint8),
            "filter": normal(state.taps * state.channels),
            "decay_log": normal(heads) - 2,
            "step_bias": normal(heads),
            "norm": normal(state.value_dim),
            "eps": EPS,
            "interleaved": interleaved,
            "sigmoid_gate": False,
        }
        self.program = program_of(device_for(isa, threads), "DeltaNet", self.fields)

    def step(self, *runs):
        """Each run is a sequence and its chunk. Gives each one's output."""
        sections = self.state.key_heads if self.interleaved else 1
        for name, parts in (("qkvz", self.parts[:4]), ("ba", self.parts[4:])):
            cut = [part.reshape(2, TOKENS, sections, -1) for part in parts]
            rows = np.concatenate(cut, -1).reshape(2, TOKENS, -1)
            given = np.concatenate([rows[sequence, own.start : own.end] for sequence, own in runs])
            self.fields[name][: len(given)] = given
        self.program.step([own for _, own in runs])
        ends = np.cumsum([len(own.token_ids) for _, own in runs])
        return np.split(self.fields["out"].copy(), ends)[:-1]

    def expected(self, sequence):
        state, own = self.state, self.fields
        q, k, v, z, b, a = (part[sequence].astype(float) for part in self.parts)
        x = np.hstack([part.reshape(TOKENS, -1) for part in (q, k, v)])
        x = np.pad(x, [(state.taps - 1, 0), (0, 0)])
        x = sum(w * x[i : i + TOKENS] for i, w in enumerate(own["filter"].reshape(state.taps, -1)))
        pieces = np.split(x * sigmoid(x), [q[0].size, 2 * q[0].size], axis=1)
        q, k, v = (piece.reshape(old.shape) for piece, old in zip(pieces, (q, k, v), strict=True))
        q, k = (y / np.sqrt(np.sum(y * y, -1, keepdims=True) + 1e-6) for y in (q, k))
        q, k = (np.repeat(y, state.value_heads // state.key_heads, axis=1) for y in (q, k))
        decay = np.exp(-np.exp(own["decay_log"]) * np.logaddexp(0, a + own["step_bias"]))
        matrix, out = np.zeros((state.value_heads, state.key_dim, state.value_dim)), []
        for t in range(TOKENS):
            matrix *= decay[t, :, None, None]
            change = sigmoid(b[t, :, None]) * (v[t] - np.einsum("hkv,hk->hv", matrix, k[t]))
            matrix += np.einsum("hk,hv->hkv", k[t], change)
            out.append(np.einsum("hkv,hk->hv", matrix, q[t]) / np.sqrt(state.key_dim))
        return (normed(np.array(out), EPS) * own["norm"] * z * sigmoid(z)).reshape(TOKENS, -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("state", SHAPES)
def test_it_computes_what_the_op_says(isa, state, interleaved):
    net = Net(state, isa, threads=3, interleaved=interleaved)
    for sequence, found in enumerate(net.step((0, chunk(TOKENS)), (1, chunk(TOKENS)))):
        assert_close(found, net.expected(sequence))


@pytest.mark.parametrize("state", SHAPES)
def test_no_bit_depends_on_chunks_crowds_threads_or_saves(isa, state):
    alone = Net(state, isa)
    expected = [alone.step((sequence, chunk(TOKENS)))[0] for sequence in (0, 1)]
    rng, net = random.Random(0), Net(state, isa, threads=4)
    # For each sequence, the count of tokens whose state each of its slots holds.
    held = [{None: 0}, {None: 0}]
    for _ in range(60):
        runs = []
        for sequence in rng.sample([0, 1], rng.randint(1, 2)):
            slot, start = rng.choice([own for own in held[sequence].items() if own[1] < TOKENS])
            count = min(rng.choice([1, 1, 2, 3, 17]), TOKENS - start)
            counts = sorted(rng.choices([0, *range(count + 1), count], k=rng.randint(0, 4)))
            slots = rng.sample(range(sequence, SLOTS, 2), len(counts))
            saves = list(zip(counts, slots, strict=True))
            held[sequence] |= {own: start + after for after, own in saves}
            runs.append((sequence, chunk(count, start, state=slot, saves=saves)))
        for (sequence, own), found in zip(runs, net.step(*runs), strict=True):
            assert np.array_equal(found, expected[sequence][own.start : own.end])


@pytest.mark.parametrize(
    ("chunks", "reason"),
    [
        ([chunk(2, state=SLOTS)], "outside the cache"),
        ([chunk(2, state=-2)], "outside the cache"),
        ([chunk(2, saves=[(2, SLOTS)])], "outside the cache"),
        ([chunk(2, saves=[(2, -1)])], "outside the cache"),
        ([chunk(2, saves=[(3, 0)])], "within their chunk"),
        ([chunk(2, saves=[(2, 0), (1, 1)])], "in order"),
        ([chunk(2, state=0), chunk(2, saves=[(2, 0)])], "another uses"),
        ([chunk(2, saves=[(1, 0)]), chunk(2, saves=[(2, 0)])], "another uses"),
    ],
)
def test_slots_that_are_not_a_chunks_own_are_refused(chunks, reason):
    with pytest.raises(ValueError, match=reason):
        Net(SHAPES[1], "scalar").step(*enumerate(chunks))
