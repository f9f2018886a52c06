"""Attention by its definition. A latent is expanded to keys and values, as models are trained."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch.nn.functional import rms_norm

from firstlight.graph.batch import Chunk
from firstlight.graph.cache import BLOCK_TOKENS, Cache
from firstlight.graph.ops import PooledIndex

# Scores and logits are made for this many rows at a time, which bounds their memory.
ROWS_AT_ONCE = 8


def rotate(x: torch.Tensor, rotary: torch.Tensor, interleaved: bool = False) -> torch.Tensor:
    """`x` is [token, head, dimension], of which as many turn as there are `rotary`. In the result,
    a pair is half of those apart either way."""
    cos, sin = rotary[:, None].chunk(2, dim=2)
    x, rest = x.tensor_split([rotary.shape[1]], dim=2)
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)


def rotate_halves(x: torch.Tensor, rotary: torch.Tensor) -> torch.Tensor:
    """Each half of a head by its half of the frequencies."""
    angles = rotary.unflatten(1, (2, 2, -1)).unbind(2)
    return torch.cat(
        [rotate(a, b.flatten(1)) for a, b in zip(x.chunk(2, 2), angles, strict=True)], 2
    )


def visible(cache: Cache, chunk: Chunk) -> torch.Tensor:
    """For each token, the first key that it sees and the end."""
    own = torch.arange(chunk.start, chunk.end)
    seen = torch.stack([(own + 1 - (cache.window or chunk.end)).clamp(min=0), own + 1], dim=1)
    if not cache.causal:
        seen[:, 1] = chunk.end
    for rows, first, end in chunk.span_rows() if cache.sees_spans else ():
        seen[rows, 1] = end
        if not cache.causal:
            seen[rows, 0] = first
    return seen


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


def pooled_heads(
    op: PooledIndex,
    queries: torch.Tensor,
    rotary: torch.Tensor,
    latest: torch.Tensor,
    norms: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's queries, and the key of a pool that would end with it. `latest` is [token,
    channel, tap], of keys and then angles."""
    heads = queries.unflatten(1, (-1, op.dim)), latest[:, None, : op.dim].mean(3)
    q, k = (
        rms_norm(x, (op.dim,), norm + op.norm_offset, op.eps)
        for x, norm in zip(heads, norms, strict=True)
    )
    return rotate(q, rotary), rotate(k, latest[:, op.dim :, 0])[:, 0]


def best_pools(
    op: PooledIndex, queries: torch.Tensor, keys: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    """The op's output for some rows of one sequence, given the keys of all its whole pools."""
    whole, most = (positions[:, None] + 1) // op.pool, op.out.width // op.pool
    is_later = torch.arange(len(keys), device=keys.device) >= whole
    scores = (queries @ keys.T).relu_().sum(1).masked_fill_(is_later, -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, :most].sort().values
    pools = torch.cat([best, whole.expand(-1, most + 1 - best.shape[1])], dim=1)
    tokens = (pools[..., None] * op.pool + torch.arange(op.pool, device=keys.device)).flatten(1)
    return tokens.masked_fill_(tokens > positions[:, None], -1)[:, :-1].float()


def choose_pools(
    op: PooledIndex,
    queries: torch.Tensor,
    keys: torch.Tensor,
    cache: torch.Tensor,
    chunks: list[Chunk],
) -> torch.Tensor:
    """Caches the keys of the rows that end a pool, and then chooses."""
    counts, out = [len(chunk.token_ids) for chunk in chunks], list[torch.Tensor]()
    for chunk, own in zip(chunks, keys.split(counts), strict=True):
        start = chunk.start // op.pool * op.pool
        shares = own[(-chunk.start - 1) % op.pool :: op.pool].reshape(-1, op.cache.head_dim)
        if len(shares):
            remember(
                cache, shares, [Chunk(range(len(shares)), start, chunk.tables)], op.cache.group
            )
    for chunk, own in zip(chunks, queries.split(counts), strict=True):
        held = _pages(cache)[_places(chunk, 0, op.cache.group)].view(cache.dtype).float()
        held = held[: chunk.end // op.pool * op.pool].reshape(-1, op.dim)
        positions = torch.arange(chunk.start, chunk.end).split(ROWS_AT_ONCE)
        for q, at in zip(own.split(ROWS_AT_ONCE), positions, strict=True):
            out.append(best_pools(op, q, held, at))
    return torch.cat(out)


def attend(
    queries: torch.Tensor,
    cache: torch.Tensor,
    expand: Callable[[torch.Tensor], tuple[torch.Tensor, ...]],
    scale: float,
    kind: Cache,
    chunks: list[Chunk],
    sinks: torch.Tensor | None = None,
    chosen: torch.Tensor | None = None,
) -> torch.Tensor:
    """`expand` makes keys and values of what `cache` holds for some tokens."""
    out: list[torch.Tensor] = []
    for chunk, own in zip(chunks, queries.split([len(c.token_ids) for c in chunks]), strict=True):
        seen = visible(kind, chunk)
        places = _places(chunk, first := int(seen[0, 0]), kind.group)
        keys, values = expand(_pages(cache)[places].view(cache.dtype).float())
        index = torch.arange(first, chunk.end)
        for q, at in zip(own.split(ROWS_AT_ONCE), seen.split(ROWS_AT_ONCE), strict=True):
            is_unseen = (index < at[:, :1]) | (index >= at[:, 1:])
            scores = (
                torch.einsum("thgd,shd->hgts", q.unflatten(1, (keys.shape[1], -1)), keys) * scale
            )
            scores = scores.masked_fill(is_unseen, -torch.inf)
            if chosen is not None:
                picks = chosen[sum(map(len, out)) :][: len(q)].long()
                picks = picks.where(picks >= 0, picks[:, :1])
                is_picked = torch.zeros_like(is_unseen).scatter_(1, picks, True)
                scores = scores.masked_fill(~is_picked, -torch.inf)
            totals = scores.logsumexp(-1, keepdim=True)
            shares = scores.softmax(-1)
            if sinks is not None:
                shares *= (totals - sinks.view(len(scores), -1, 1, 1)).sigmoid()
            out.append(torch.einsum("hgts,shd->thgd", shares, values).flatten(1))
    return torch.cat(out)
