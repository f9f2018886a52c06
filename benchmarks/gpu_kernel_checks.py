"""Each Triton kernel against its definition in float32, on a card or in the interpreter.

A check returns its error over what the 16-bit type allows, so more than 1 is a failure.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import rms_norm, silu

from firstlight.backends.cuda.batch import Batch, Batcher
from firstlight.backends.cuda.device import Device
from firstlight.backends.cuda.triton_ops import TritonOps
from firstlight.backends.cuda.weights import CudaWeights, Stack
from firstlight.backends.reference import attention, routing
from firstlight.footprints import CudaFootprint
from firstlight.formats.convert import convert
from firstlight.formats.rows import BlockRows, DenseRows
from firstlight.graph import ops
from firstlight.graph.batch import Chunk
from firstlight.graph.cache import BLOCK_TOKENS, KVCache, LatentCache
from firstlight.graph.kinds import FP8, INT4, INT8, Dense, Kind
from firstlight.graph.weights import Part, Weight
from firstlight.hardware.gpu import CARDS

Tensor = torch.Tensor
_BLOCKS = 16
# Prompts that begin and end within blocks, beside decoding; and then decoding alone.
_STEPS = (
    [
        Chunk([0] * 150, 0, [[9, 2, 7, 0, 4, 12]]),
        Chunk([0], 0, [[5]]),
        Chunk([0] * 30, 0, [[3, 8]]),
    ],
    [
        Chunk([0] * 21, 150, [[9, 2, 7, 0, 4, 12]]),
        Chunk([0], 1, [[5]]),
        Chunk([0] * 3, 30, [[3, 8]]),
    ],
    [Chunk([0], 171, [[9, 2, 7, 0, 4, 12]]), Chunk([0], 2, [[5]]), Chunk([0], 33, [[3, 8]])],
)


class Bench:
    def __init__(self, device: str, dtype: torch.dtype, capability: tuple[int, int]) -> None:
        self.device, self.dtype = Device(device), dtype
        self.kernels: Any = TritonOps(capability, torch.empty(2**20, device=device))
        self._random = torch.Generator().manual_seed(0)

    def noise(self, *shape: int, precise: bool = False) -> Tensor:
        values = torch.randn(shape, generator=self._random)
        return values.to(self.device.torch, torch.float32 if precise else self.dtype)

    def error(self, ours: Tensor, truth: Tensor, roundings: float = 4) -> float:
        """The worst element, against that many roundings of the largest."""
        worst = (ours.float().cpu() - truth.cpu()).abs().nan_to_num(torch.inf).max()
        return float(
            worst / (truth.abs().max().cpu() * roundings * torch.finfo(self.dtype).eps / 2)
        )

    def batch(self, chunks: list[Chunk]) -> Batch:
        return Batcher(self.device, self.device.allocate("step", 2**16)).upload(chunks)

    def cache(self, heads: int, entry: int, is_float8: bool) -> tuple[Tensor, Tensor]:
        """Ours, full of NaN, and the reference's."""
        shape, kind = (
            (_BLOCKS, heads, BLOCK_TOKENS, entry),
            torch.float8_e4m3fn if is_float8 else self.dtype,
        )
        ours = torch.full(shape, torch.nan).to(kind)
        theirs = torch.zeros(_BLOCKS * BLOCK_TOKENS, heads * entry, dtype=kind)
        return (ours.view(torch.uint8) if is_float8 else ours).to(self.device.torch), theirs

    def stack(self, kind: Kind, count: int, outputs: int, inputs: int) -> tuple[Stack, Tensor]:
        """With what its matrices stand for."""
        weight = Weight((Part(("w",), "weight", (outputs, inputs)),))
        footprint = CudaFootprint("float16", "float16", CARDS[0], 1, 1, True)
        weights = CudaWeights(self.device, footprint, count * footprint.weight_bytes(weight, kind))
        stack, matrices = weights.allocate(weight, kind, count), []
        for matrix in range(count):
            rows = convert(
                DenseRows(self.noise(outputs, inputs).float().cpu().numpy(), "float32"), kind, 1
            )
            if isinstance(rows, BlockRows) and rows.kind.ordered:
                rows = replace(
                    rows, order=np.random.default_rng(matrix).permutation(inputs).astype("i4")
                )
            weights.load(stack, matrix, 0, rows)
            matrices.append(torch.tensor(rows.as_float32()))
        return stack, torch.stack(matrices)


def norm(bench: Bench) -> float:
    x, addend, weight = (
        bench.noise(*shape, precise=True) for shape in ((3, 1100), (3, 1100), (1100,))
    )
    total, out = x + 1e5 * addend, bench.noise(3, 1100)  # far beyond float16
    bench.kernels.norm(x, weight, 1e-5, out, addend, 1e5)
    return max(bench.error(out, rms_norm(total, (1100,), weight, 1e-5)), bench.error(x, total))


def gate(bench: Bench) -> float:
    both, out = bench.noise(3, 2 * 1030), bench.noise(3, 1030)
    truth = silu(both[:, :1030].float()) * both[:, 1030:].float()
    bench.kernels.gate(both, out)
    return bench.error(out, truth)


def _angles(bench: Bench, rows: int, dim: int) -> Tensor:
    turns = 3 * bench.noise(rows, dim // 2, precise=True)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def _paged_attention(
    bench: Bench, kind: KVCache, heads: int, is_float8: bool, norms: list[Tensor]
) -> float:
    dim, nothing = kind.head_dim, ops.Buffer("", 0)
    op = ops.Attention(nothing, nothing, heads, kind, dim**-0.5, None, None, 1e-5, nothing)
    (ours, theirs), errors = bench.cache(kind.heads, 2 * dim, is_float8), []
    for chunks in _STEPS:
        batch, rows = bench.batch(chunks), sum(len(chunk.token_ids) for chunk in chunks)
        qkv, angles = bench.noise(rows, heads + 2 * kind.heads, dim), _angles(bench, rows, dim)
        q, k, v = qkv.float().cpu().split([heads, kind.heads, kind.heads], dim=1)
        if norms:
            q, k = (rms_norm(x, (dim,), w.cpu(), 1e-5) for x, w in zip((q, k), norms, strict=True))
        attention.remember(
            theirs, torch.cat([attention.rotate(k, angles.cpu()), v], 1).flatten(1), chunks
        )

        def expand(entries: Tensor) -> tuple[Tensor, ...]:
            return tuple(entries.unflatten(1, (2, kind.heads, -1)).unbind(1))

        truth = attention.attend(
            attention.rotate(q, angles.cpu()), theirs, expand, op.scale, kind.window, chunks
        )
        out = bench.noise(rows, heads, dim)
        bench.kernels.write_keys(op, qkv.flatten(1), angles, batch, ours, norms)
        bench.kernels.attend(kind, op.scale, qkv[:, :heads], ours, batch, out)
        errors.append(bench.error(out.flatten(1), truth))
    return max(errors)


def grouped_queries_with_norms(bench: Bench) -> float:
    norms = [1 + bench.noise(24, precise=True) / 4 for _ in range(2)]
    return _paged_attention(bench, KVCache(2, 24), 6, False, norms)


def sliding_window(bench: Bench) -> float:
    return _paged_attention(bench, KVCache(1, 16, window=70), 20, False, [])


def float8_cache(bench: Bench) -> float:
    return _paged_attention(bench, KVCache(2, 32), 2, True, [])


def latent_attention(bench: Bench) -> float:
    kind, heads, nothing, errors = LatentCache(40, 8), 10, ops.Buffer("", 0), []
    ours, theirs = bench.cache(1, 48, False)
    weight = 1 + bench.noise(40, precise=True) / 4
    op = ops.LatentAttention(
        nothing, nothing, nothing, kind, Weight(()), Weight(()), 1e-5, 0.1, True, nothing, nothing
    )
    for chunks in _STEPS:
        batch, rows = bench.batch(chunks), sum(len(chunk.token_ids) for chunk in chunks)
        queries, latent, absorbed = (
            bench.noise(rows, *shape) for shape in ((heads, 20), (48,), (heads, 48))
        )
        angles = _angles(bench, rows, 8)
        turned = [
            attention.rotate(x.float().cpu()[..., -8:], angles.cpu(), True)
            for x in (queries, latent[:, None])
        ]
        normed = rms_norm(latent[:, :40].float(), (40,), weight, 1e-5).cpu()
        attention.remember(theirs, torch.cat([normed, turned[1][:, 0]], 1), chunks)
        whole = torch.cat([absorbed[..., :40].float().cpu(), turned[0]], 2)
        truth = attention.attend(
            whole, theirs, lambda e: (e[:, None], e[:, None, :40]), 0.1, None, chunks
        )
        bench.kernels.write_latent(op, queries, latent, angles, batch, ours, weight, absorbed)
        bench.kernels.attend(kind, 0.1, absorbed, ours, batch, absorbed)
        errors.append(bench.error(absorbed[..., :40].flatten(1), truth))
    return max(errors)


def route(bench: Bench) -> float:
    errors = []
    for experts, rule, biased in [
        (160, ops.Routing(scale=16.0, groups=8, kept_groups=3), False),
        (384, ops.Routing(True, True, 2.5, groups=6, kept_groups=2, group_best=2), True),
        (1000, ops.Routing(normalize=True), False),
    ]:
        logits, out = bench.noise(5, experts, precise=True), bench.noise(5, 12, precise=True)
        bias = bench.noise(experts, precise=True) / 10 if biased else None
        bench.kernels.route(logits, rule, bias, out)
        truth = routing.route(logits, rule, bias, 6)
        errors += [
            float((out[:, :6] != truth[:, :6]).sum()) * 2,
            bench.error(out[:, 6:], truth[:, 6:]),
        ]
    return max(errors)


_KINDS: list[Kind] = [
    INT4.grouped(32),
    INT4.grouped(64, ordered=True),
    INT8,
    FP8,
    FP8.grouped(128),
]


def packed_products(bench: Bench) -> float:
    errors = []
    for kind, rows in zip(_KINDS * 2, [1] * 5 + [140] * 5, strict=True):
        (stack, [matrix]), x, out = (
            bench.stack(kind, 1, 70, 202),
            bench.noise(rows, 202),
            bench.noise(rows, 70),
        )
        bench.kernels.matmul(x, stack, out)
        errors.append(bench.error(out, x.float().cpu() @ matrix.T))
    return max(errors)


def experts(bench: Bench) -> float:
    """Sorting, the stacked product and the weighted sum, for a rank with some of the experts."""
    errors, dense = [], Dense(str(bench.dtype).removeprefix("torch."))
    for kind, rows, among in [(dense, 1, 160), (_KINDS[1], 40, 9), (_KINDS[4], 600, 7)]:
        (stack, matrices), own = bench.stack(kind, 5, 20, 64), range(2, 7)
        weights, chosen = bench.noise(rows, 7, precise=True).topk(2)
        routes, x = torch.cat([chosen.float(), weights], 1), bench.noise(rows, 64)
        results, out = (
            torch.full((2 * rows, 20), torch.nan, device=x.device),
            bench.noise(rows, 20, precise=True),
        )
        every = torch.cat([torch.zeros(2, 20, 64), matrices])[chosen.cpu()]
        truth = out.cpu() + torch.einsum("rk,rkoi,ri->ro", weights.cpu(), every, x.float().cpu())
        scratch = torch.full((8 * rows + 4,), -7, dtype=torch.int32, device=x.device)
        bench.kernels.matmul(
            x, replace(stack, first=2), results, bench.kernels.group(routes[:, :2], among, scratch)
        )
        bench.kernels.combine(results, routes, own, out)
        errors.append(bench.error(out, truth))
    return max(errors)


CHECKS: list[Callable[[Bench], float]] = [
    norm,
    gate,
    grouped_queries_with_norms,
    sliding_window,
    float8_cache,
    latent_attention,
    route,
    packed_products,
    experts,
]
