"""Latent attention for a long chunk, with its keys and values expanded.

That takes about a third of the absorbed form's arithmetic, and PyTorch's own attention can do it.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.device import CudaDevice
from firstlight.graph import ops
from firstlight.graph.cache import BLOCK_TOKENS, blocks_for

Tensor = torch.Tensor
_MOST_QUERY_ELEMENTS = 2**23


def attend(
    device: CudaDevice,
    op: ops.LatentAttention,
    queries: Tensor,
    turned: Tensor,
    maps: Tensor,
    cache: Tensor,
    batch: Batch,
    longest: int,
    memory: Tensor,
    out: Tensor,
) -> None:
    """For each chunk of more than `longest` tokens. `queries` are [row, head, dimension] without
    their `turned` ends, and `maps` are [head, key and value, latent]."""
    (_, heads, nope), rope, rank = queries.shape, op.cache.rope_dim, op.cache.rank
    mapped, value_dim = maps.shape[1], out.shape[2]
    for rows, table, keys in _long_chunks(batch, op.cache.group, longest):
        size, count = len(table) * BLOCK_TOKENS * (rank + rope), rows.stop - rows.start
        entries, rest = memory[:size].view(-1, *cache.shape[1:]), memory[size:]
        if cache.dtype == torch.uint8:
            codes = rest.view(torch.uint8)[:size].view(entries.shape)
            entries.copy_(torch.index_select(cache, 0, table, out=codes).view(torch.float8_e4m3fn))
        else:
            torch.index_select(cache, 0, table, out=entries)
        latents, shared = entries.flatten(0, 2)[:keys].split([rank, rope], dim=1)
        room = len(rest) // (keys * (2 * mapped + rope))
        step = max(1, min(room, _MOST_QUERY_ELEMENTS // (count * (nope + rope))))
        for own in (slice(first, first + step) for first in range(0, heads, step)):
            used = keys * len(maps[own])
            both = rest[: used * mapped].view(keys, -1)
            torch.mm(latents, maps[own].flatten(0, 1).T, out=both)
            key, value = both.view(keys, -1, mapped).split([nope, value_dim], dim=2)
            whole = rest[used * mapped : used * (2 * mapped + rope)].view(keys, -1, mapped + rope)
            torch.cat([key, shared[:, None].expand(-1, key.shape[1], -1), value], 2, out=whole)
            # Flash attention wants values as wide as keys, so they begin with part of the key.
            query = torch.cat([queries[rows, own], turned[rows, own]], dim=2)
            given = (query, whole[..., : nope + rope], whole[..., value_dim:])
            q, k, v = (x.transpose(0, 1)[None] for x in given)
            found = device.attend(q, k, v, op.scale)
            out[rows, own] = found[0, :, :, -value_dim:].transpose(0, 1)


def _long_chunks(batch: Batch, group: int, longest: int) -> Iterator[tuple[slice, Tensor, int]]:
    """Each one's rows, block table and number of keys."""
    lengths = [blocks_for(chunk.end) for chunk in batch.source]
    row, first = 0, sum(lengths) * list(batch.first_blocks).index(group)
    for chunk, length in zip(batch.source, lengths, strict=True):
        if (count := len(chunk.token_ids)) > longest:
            yield slice(row, row + count), batch.blocks[first : first + length], chunk.end
        row, first = row + count, first + length
