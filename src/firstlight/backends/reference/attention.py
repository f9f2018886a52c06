"""Attention by its definition. A latent is expanded to keys and values, as models are trained."""

from __future__ import annotations

from collections.abc import Callable

import torch

from firstlight.graph.batch import Chunk
from firstlight.graph.cache import BLOCK_TOKENS

# Scores and logits are made for this many rows at a time, which bounds their memory.
ROWS_AT_ONCE = 8


def rotate(x: torch.Tensor, rotary: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """`x` is [token, head, dimension], of which as many turn as there are `rotary`. In the result,
    a pair is half of those apart either way."""
    cos, sin = rotary[:, None].chunk(2, dim=2)
    x, rest = x.tensor_split([rotary.shape[1]], dim=2)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def _pages(cache: torch.Tensor) -> torch.Tensor:
    """[block, token, byte], as PyTorch cannot index FP8."""
    return cache.view(-1, BLOCK_TOKENS, cache.shape[-1]).view(torch.uint8)


def _places(chunk: Chunk, first: int, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    index = torch.arange(first, chunk.end)
    return torch.tensor(chunk.tables[group])[index // BLOCK_TOKENS], index % BLOCK_TOKENS


def remember(
    cache: torch.Tensor, entries: torch.Tensor, chunks: list[Chunk], group: int = 0
) -> None:
    if cache.dtype == torch.float8_e4m3fn:
        entries = entries.clamp(-448, 448)
    rows = entries.to(cache.dtype).contiguous().view(torch.uint8)
    for chunk, own in zip(chunks, rows.split([len(c.token_ids) for c in chunks]), strict=True):
        _pages(cache)[_places(chunk, chunk.start, group)] = own


def choose(
    queries: torch.Tensor,
    weights: torch.Tensor,
    cache: torch.Tensor,
    top_k: int,
    chunks: list[Chunk],
    group: int,
) -> torch.Tensor:
    """A row that sees fewer than `top_k` repeats its last."""
    out: list[torch.Tensor] = []
    for chunk in chunks:
        keys = _pages(cache)[_places(chunk, 0, group)].view(cache.dtype).float()
        for seen in range(chunk.start + 1, chunk.end + 1):
            scores = weights[len(out)] @ (queries[len(out)] @ keys[:seen].T).relu()
            best = scores.argsort(descending=True, stable=True)[:top_k].sort().values
            out.append(best[torch.arange(top_k).clamp(max=seen - 1)])
    return torch.stack(out).float()


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    expand: Callable[[torch.Tensor], tuple[torch.Tensor, ...]],
    scale: float,
    window: int | None,
    chunks: list[Chunk],
    causal: bool = True,
    group: int = 0,
    sinks: torch.Tensor | None = None,
    chosen: torch.Tensor | None = None,
) -> torch.Tensor:
    """`expand` makes keys and values of what `cache` holds for some tokens."""
    out: list[torch.Tensor] = []
    for chunk, own in zip(chunks, queries.split([len(c.token_ids) for c in chunks]), strict=True):
        reach = window or chunk.end
        first = max(0, chunk.start + 1 - reach)
        keys, values = expand(_pages(cache)[_places(chunk, first, group)].view(cache.dtype).float())
        index = torch.arange(chunk.start, chunk.end).clamp(min=0 if causal else chunk.end - 1)
        for q, at in zip(own.split(ROWS_AT_ONCE), index.split(ROWS_AT_ONCE), strict=True):
            age = at[:, None] - torch.arange(first, chunk.end)
            scores = (
                torch.einsum("thgd,shd->hgts", q.unflatten(1, (keys.shape[1], -1)), keys) * scale
            )
            scores = scores.masked_fill((age < 0) | (age >= reach), -torch.inf)
            if chosen is not None:
                picks = chosen[sum(map(len, out)) :][: len(q)].long()
                is_picked = torch.zeros_like(age, dtype=torch.bool).scatter_(1, picks, True)
                scores = scores.masked_fill(~is_picked, -torch.inf)
            totals = scores.logsumexp(-1, keepdim=True)
            shares = scores.softmax(-1)
            if sinks is not None:
                shares *= (totals - sinks.view(len(scores), -1, 1, 1)).sigmoid()
            out.append(torch.einsum("hgts,shd->thgd", shares, values).flatten(1))
    return torch.cat(out)
