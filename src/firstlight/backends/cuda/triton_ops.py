"""Launches the Triton kernels, with the planned tiles. Nothing here waits for the card."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from triton import cdiv

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.kernels import attention, experts, matmul, rowwise
from firstlight.backends.cuda.weights import Stack
from firstlight.footprints import tiles
from firstlight.footprints.cuda import matmul_bits
from firstlight.footprints.tiles import Tile, power_of_two
from firstlight.graph import ops
from firstlight.graph.cache import BLOCK_TOKENS, Cache, LatentCache

Tensor = torch.Tensor

_BLOCK = 1024
_HEADS = 8
# Up to this many rows for each matrix, a product is bound by reading the weights.
_FEW_ROWS = 32
_NO_WINDOW = 2**30


@dataclass(frozen=True)
class Groups:
    """(row, choice) pairs sorted by what was chosen, and cut into tiles."""

    pairs: Tensor
    tiles: Tensor
    few_rows: bool


class TritonOps:
    def __init__(self, capability: tuple[int, int], partial: Tensor) -> None:
        self._capability, self._partial = capability, partial

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        tile: Tile | None,
        *arguments: Any,
        **constants: Any,
    ) -> None:
        if tile:
            constants |= tile.options
        if all(grid):
            kernel[grid](*arguments, **constants)

    def norm(
        self,
        x: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        addend: Tensor | None,
        scale: float,
        bias: Tensor | None = None,
    ) -> None:
        rows, width = x.shape
        block = power_of_two(width)
        constants = {
            "ADDS": addend is not None,
            "CENTRES": bias is not None,
            "BLOCK": block,
            "num_warps": min(16, max(1, block // 512)),
        }
        addend, bias = x if addend is None else addend, weight if bias is None else bias
        given = (x, addend, weight, bias, out, width, scale, eps)
        self.launch(rowwise.norm, (rows,), None, *given, **constants)

    def gate(self, both: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        self.launch(rowwise.gate, (rows, cdiv(width, _BLOCK)), None, both, out, width, BLOCK=_BLOCK)

    def write_keys(
        self,
        op: ops.Attention,
        qkv: Tensor,
        angles: Tensor,
        batch: Batch,
        cache: Tensor,
        norms: list[Tensor],
    ) -> None:
        dim, key_heads = op.cache.head_dim, op.cache.heads
        self.launch(
            rowwise.write_keys,
            (len(qkv), cdiv(op.heads + 2 * key_heads, _HEADS)),
            None,
            *(
                qkv,
                angles,
                batch.slots,
                cache,
                *(norms or [angles] * 2),
                op.eps,
                op.heads,
                key_heads,
            ),
            DIM=dim,
            NORMS=bool(norms),
            PAGE=BLOCK_TOKENS,
            HEADS=_HEADS,
            HALF=power_of_two(dim // 2),
        )

    def write_latent(
        self,
        op: ops.LatentAttention,
        queries: Tensor,
        latent: Tensor,
        angles: Tensor,
        batch: Batch,
        cache: Tensor,
        norm: Tensor,
        absorbed: Tensor,
    ) -> None:
        rows, heads, dim = queries.shape
        self.launch(
            rowwise.write_latent,
            (rows, cdiv(heads, _HEADS)),
            None,
            *(queries, latent, angles, batch.slots, cache, norm, absorbed, op.eps, heads),
            QUERY=dim,
            RANK=op.cache.rank,
            ROPE=op.cache.rope_dim,
            INTERLEAVED=op.interleaved,
            HEADS=_HEADS,
            HALF=power_of_two(op.cache.rope_dim // 2),
            BLOCK=power_of_two(op.cache.rank),
        )

    def attend(
        self, kind: Cache, scale: float, queries: Tensor, cache: Tensor, batch: Batch, out: Tensor
    ) -> None:
        """`queries` and `out` are [row, head, dimension]. For a latent they are the same memory."""
        rows, heads, _ = queries.shape
        key_heads, chunks = cache.shape[1], len(batch.starts) - 1
        tile = tiles.attention_tile(kind, batch.is_decoding, self._capability)
        group = heads // key_heads
        across = key_heads * cdiv(group, tile.rows)
        splits, along = 1, rows // max(1, tile.rows // group) + chunks
        if batch.is_decoding:
            # It goes by the rows alone, so that a graph holds for contexts of any length.
            along, splits = (
                rows,
                max(1, min(tiles.MOST_KEY_SPLITS, tiles.ATTENTION_BLOCKS // (rows * across))),
            )
        dim, rope = tiles.value_width(kind), kind.rope_dim if isinstance(kind, LatentCache) else 0
        self.launch(
            attention.attend,
            (along, across, splits),
            tile,
            *(queries, cache, out, self._partial, batch.first_rows, batch.starts),
            *(batch.first_blocks, batch.blocks, scale, chunks, kind.window or _NO_WINDOW),
            *(
                0 if kind.causal else rows,
                splits,
                group,
                key_heads,
                queries.stride(0),
                out.stride(0),
            ),
            DIM=dim,
            ROPE=rope,
            DECODING=batch.is_decoding,
            PAGE=BLOCK_TOKENS,
            ROWS=tile.rows,
            KEYS=tile.columns,
            BLOCK=tile.depth,
            ROPE_BLOCK=power_of_two(rope, 16),
        )
        if splits > 1:
            constants = {"DIM": dim, "ROPE": rope, "SPLITS": tiles.MOST_KEY_SPLITS, "BLOCK": 128}
            given = (self._partial, out, splits, out.stride(0))
            self.launch(attention.merge, (rows, heads, cdiv(dim, 128)), None, *given, **constants)

    def route(self, logits: Tensor, routing: ops.Routing, bias: Tensor | None, out: Tensor) -> None:
        groups = routing.groups if routing.kept_groups < routing.groups else 1
        size, top_k = logits.shape[1] // groups, out.shape[1] // 2
        self.launch(
            experts.route,
            (len(logits),),
            None,
            *(logits, logits if bias is None else bias, out, routing.scale),
            *(top_k, groups, size, routing.kept_groups),
            SIGMOID=routing.sigmoid,
            NORMALIZE=routing.normalize,
            BIASED=bias is not None,
            GROUP_BEST=routing.group_best,
            GROUPS=power_of_two(groups),
            SIZE=power_of_two(size),
            CHOICES=power_of_two(top_k),
            num_warps=1 if logits.shape[1] <= 512 else 8,
        )

    def group(self, choices: Tensor, among: int, scratch: Tensor) -> Groups:
        count, few_rows = choices.numel(), choices.numel() <= _FEW_ROWS * among
        rows = tiles.stack_rows(few_rows)
        # Whichever numbering of tiles leaves fewer empty.
        by_pair = count <= count // rows + among
        length = count if by_pair else count // rows + among
        offset = cdiv(count, 4) * 4
        groups = Groups(scratch[:count], scratch[offset : offset + 3 * length], few_rows)
        given = (count, choices.shape[1], choices.stride(0), rows, int(by_pair))
        self.launch(
            experts.sort_pairs,
            (among,),
            None,
            choices,
            groups.pairs,
            groups.tiles,
            *given,
            BLOCK=_BLOCK,
        )
        return groups

    def matmul(
        self, x: Tensor, stack: Stack, out: Tensor, groups: Groups | None = None, adds: bool = False
    ) -> None:
        """With `groups`, `out` has a row for each pair, and `x` for each pair or each row."""
        kind, (outputs, depth) = stack.kind, stack.shape
        few_rows = groups.few_rows if groups else len(x) <= _FEW_ROWS
        tile = tiles.matmul_tile(kind, few_rows, groups is not None, self._capability)
        words, orders = (
            own if own.numel() else stack.values for own in (stack.words, stack.orders)
        )
        self.launch(
            matmul.matmul,
            (
                len(groups.tiles) // 3 if groups else cdiv(len(x), tile.rows),
                cdiv(outputs, tile.columns),
            ),
            tile,
            *(x, stack.values, words, orders, out),
            *((groups.pairs, groups.tiles) if groups else (x, x)),
            *(
                len(x),
                stack.first,
                len(stack),
                len(out) // len(x),
                outputs,
                depth,
                stack.values.shape[2],
            ),
            *(
                getattr(kind, "group", None) or depth,
                stack.values.stride(0),
                words.stride(0),
                orders.stride(0),
            ),
            BITS=matmul_bits(kind),
            ORDERED=bool(stack.orders.numel()),
            STACKED=groups is not None,
            ADDS=adds,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            DEPTH=tile.depth,
        )

    def combine(self, results: Tensor, routes: Tensor, own: range, out: Tensor) -> None:
        rows, width = out.shape
        given = (results, routes, out, width, routes.shape[1] // 2, own.start, len(own))
        self.launch(experts.combine, (rows, cdiv(width, _BLOCK)), None, *given, BLOCK=_BLOCK)
