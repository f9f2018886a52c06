"""Each op by its definition, in float32."""

from __future__ import annotations

import torch
from torch.nn.functional import linear, rms_norm, silu

from firstlight.backends.reference.sampler import sample
from firstlight.formats import DenseRows
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Draw, Drawn
from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.graph.weights import Weight
from firstlight.planner.memory import Memory

# Scores and logits are made for this many rows at a time, which bounds their memory.
_ROWS_AT_ONCE = 8


def _slots(chunk: Chunk, first: int, end: int) -> torch.Tensor:
    index = torch.arange(first, end)
    return torch.tensor(chunk.blocks)[index // BLOCK_TOKENS] * BLOCK_TOKENS + index % BLOCK_TOKENS


def _positions(chunk: Chunk) -> torch.Tensor:
    return torch.tensor(chunk.positions or [range(chunk.start, chunk.end)] * 3)


class ReferenceBackend:
    def __init__(self, graph: ops.Graph, dtype: str, memory: Memory) -> None:
        stored = getattr(torch, dtype)
        self._graph = graph
        self.weights = {
            weight: torch.empty(weight.shape, dtype=stored if weight.is_matrix else torch.float32)
            for weight in graph.weights
        }
        slots = memory.blocks * BLOCK_TOKENS
        self.caches = {
            cache: torch.empty(slots, 2, cache.heads, cache.head_dim, dtype=stored)
            for cache in graph.caches
        }

    def load(self, weight: Weight, part: int, rows: DenseRows) -> int:
        values = torch.from_numpy(rows.as_float32())
        target = self.weights[weight][weight.first_row(part) + rows.first :][: len(values)]
        target.copy_(values)
        return int((target.isinf() & values.isfinite()).sum())

    @torch.no_grad()
    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        draws: list[Draw] = []
        drawn_rows: list[int] = []
        first_row = 0
        for chunk in chunks:
            draws += chunk.draws
            drawn_rows += [first_row + draw.offset for draw in chunk.draws]
            first_row += len(chunk.token_ids)

        values: dict[ops.Buffer, torch.Tensor] = {}
        drawn: list[Drawn] = []
        for op in self._graph.ops:
            match op:
                case ops.Embed():
                    values[op.out] = torch.cat([self._embed(op, chunk) for chunk in chunks])
                case ops.Angles():
                    positions = torch.cat([_positions(chunk) for chunk in chunks], dim=1)
                    angles = (
                        positions[list(op.axes)].T.float() * torch.tensor(op.frequencies).float()
                    )
                    values[op.out] = torch.cat([angles.cos(), angles.sin()], dim=1) * op.scale
                case ops.Norm():
                    values[op.out] = self._norm(values[op.x], op.weight, op.eps)
                case ops.Linear():
                    y = self._linear(op, values[op.x])
                    values[op.out] = values[op.out] + y if op.add else y
                case ops.Attention():
                    values[op.out] = self._attention(op, values[op.qkv], values[op.angles], chunks)
                case ops.KeepDrawn():
                    values = {buffer: values[buffer][drawn_rows] for buffer in op.buffers}
                case ops.Logits():
                    head = self.weights[op.weight].float()
                    blocks = values[op.x].split(_ROWS_AT_ONCE)
                    logits = (row for block in blocks for row in linear(block, head))
                    drawn = list(map(sample, logits, draws))
        return drawn

    def _embed(self, op: ops.Embed, chunk: Chunk) -> torch.Tensor:
        rows = self.weights[op.table][list(chunk.token_ids)].float()
        for offset, given in chunk.embeddings:
            rows[offset : offset + len(given)] = torch.from_numpy(given)
        return rows

    def _norm(self, x: torch.Tensor, weight: Weight | None, eps: float) -> torch.Tensor:
        return x if weight is None else rms_norm(x, x.shape[-1:], self.weights[weight], eps)

    def _linear(self, op: ops.Linear, x: torch.Tensor) -> torch.Tensor:
        y = linear(x, self.weights[op.weight].float(), self.weights[op.bias] if op.bias else None)
        if op.weight.gated:
            gate, up = y.chunk(2, dim=1)
            return silu(gate) * up
        return y

    def _attention(
        self, op: ops.Attention, qkv: torch.Tensor, angles: torch.Tensor, chunks: list[Chunk]
    ) -> torch.Tensor:
        kind, cache = op.cache, self.caches[op.cache]
        cos, sin = angles[:, None].chunk(2, dim=2)

        def rotate(x: torch.Tensor) -> torch.Tensor:
            a, b = x.chunk(2, dim=2)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=2)

        heads = qkv.unflatten(1, (-1, kind.head_dim))
        q, k, v = heads.split_with_sizes([op.heads, kind.heads, kind.heads], dim=1)
        q = rotate(self._norm(q, op.query_norm, op.eps)).unflatten(1, (kind.heads, -1))
        k = rotate(self._norm(k, op.key_norm, op.eps))
        slots = torch.cat([_slots(chunk, chunk.start, chunk.end) for chunk in chunks])
        cache[slots] = torch.stack([k, v], dim=1).to(cache.dtype)

        out: list[torch.Tensor] = []
        row = 0
        for chunk in chunks:
            window = kind.window or chunk.end
            first = max(0, chunk.start + 1 - window)
            keys, values = cache[_slots(chunk, first, chunk.end)].float().unbind(1)
            for start in range(chunk.start, chunk.end, _ROWS_AT_ONCE):
                index = torch.arange(start, min(chunk.end, start + _ROWS_AT_ONCE))
                age = index[:, None] - torch.arange(first, chunk.end)
                scores = torch.einsum("thgd,shd->hgts", q[row : row + len(index)], keys) * op.scale
                scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
                out.append(torch.einsum("hgts,shd->thgd", scores.softmax(-1), values).flatten(1))
                row += len(index)
        return torch.cat(out)
