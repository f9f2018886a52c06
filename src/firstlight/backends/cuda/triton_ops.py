"""Launches the Triton kernels, with the planned tiles. Nothing here waits for the GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from triton import cdiv

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.cache import StateSlots
from firstlight.backends.cuda.kernels import attention, delta_net, experts, matmul, rowwise
from firstlight.backends.cuda.weights import Stack
from firstlight.footprints import tiles
from firstlight.footprints.cuda import matmul_bits
from firstlight.footprints.tiles import Tile, power_of_two
from firstlight.graph import ops
from firstlight.graph.batch import MOST_SAVES
from firstlight.graph.cache import BLOCK_TOKENS, Cache, LatentCache

Tensor = torch.Tensor

_BLOCK = 1024
_HEADS = 8
# Up to this many rows for each matrix, a product is bound by reading the weights.
_FEW_ROWS = 32
_NO_WINDOW = 2**30
_FILTERED_TOKENS = 16
# Of a delta net's matrix, one warp keeps this many elements in its registers.
_STATE_ELEMENTS = 2048


@dataclass(frozen=True)
class Groups:
    """(row, choice) pairs sorted by what was chosen, and cut into tiles."""

    pairs: Tensor
    tiles: Tensor
    few_rows: bool


class TritonOps:
    def __init__(
        self, capability: tuple[int, int], partial: Tensor, blocks: int = tiles.ATTENTION_BLOCKS
    ) -> None:
        """`blocks` is how many keep the GPU busy."""
        self._capability, self._partial, self._blocks = capability, partial, blocks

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
        op: ops.Norm,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        addend: Tensor | None,
        scale: float,
    ) -> None:
        rows, width = x.shape
        block = power_of_two(width)
        self.launch(
            rowwise.norm,
            (rows,),
            None,
            *(x, addend, weight, bias, out, width, scale, op.eps, float(op.offset)),
            ADDS=op.add,
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
            maxnreg=128,  # all that 16 warps can have
        )

    def gate(
        self, both: Tensor, out: Tensor, activation: str | None = None, adds: bool = False
    ) -> None:
        rows, width = out.shape
        constants = {"ACTIVATION": activation or "silu", "ADDS": adds, "BLOCK": _BLOCK}
        self.launch(rowwise.gate, (rows, cdiv(width, _BLOCK)), None, both, out, width, **constants)

    def write_keys(
        self,
        op: ops.Attention,
        qkv: Tensor,
        rotary: Tensor | None,
        batch: Batch,
        cache: Tensor,
        norms: Sequence[Tensor | None],
    ) -> None:
        dim, key_heads = op.cache.head_dim, op.cache.heads
        self.launch(
            rowwise.write_keys,
            (len(qkv), cdiv(op.heads + 2 * key_heads, _HEADS)),
            None,
            *(qkv, rotary, batch.slots[op.cache.group], cache, *norms),
            *(op.eps, float(op.norm_offset), op.heads, key_heads, cache.stride(0)),
            DIM=dim,
            ROPE=0 if rotary is None else rotary.shape[1],
            GATED=op.gated,
            PAGE=BLOCK_TOKENS,
            HEADS=_HEADS,
            HALF=power_of_two(dim // 2),
        )

    def write_latent(
        self,
        op: ops.LatentAttention,
        queries: Tensor,
        latent: Tensor,
        rotary: Tensor,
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
            *(queries, latent, rotary, batch.slots[op.cache.group], cache, norm, absorbed),
            *(op.eps, heads, cache.stride(0)),
            QUERY=dim,
            RANK=op.cache.rank,
            ROPE=op.cache.rope_dim,
            INTERLEAVED=op.interleaved,
            PAGE=BLOCK_TOKENS,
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
                max(1, min(tiles.MOST_KEY_SPLITS, self._blocks // (rows * across))),
            )
        dim, rope = tiles.value_width(kind), kind.rope_dim if isinstance(kind, LatentCache) else 0
        self.launch(
            attention.attend,
            (along, across, splits),
            tile,
            *(queries, cache, out, self._partial, batch.first_rows, batch.starts),
            *(batch.first_blocks[kind.group], batch.blocks, scale, chunks),
            *(kind.window or _NO_WINDOW, 0 if kind.causal else rows, splits, group, key_heads),
            *(*queries.stride()[:2], out.stride(0), cache.stride(0)),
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

    def delta_net(
        self,
        op: ops.DeltaNet,
        qkvz: Tensor,
        ba: Tensor,
        weights: Sequence[Tensor],
        batch: Batch,
        slots: StateSlots,
        mixed: Tensor,
        out: Tensor,
    ) -> None:
        """`weights` are the op's four, in its order. `mixed` is room for the filtered channels."""
        state, (taps, decay_log, step_bias, norm) = op.state, weights
        rows, chunks, stride = len(qkvz), len(batch.starts) - 1, slots.matrices.stride(0)
        where = (batch.first_rows, batch.states, batch.saves)
        layout = {
            "KEY_HEADS": state.key_heads,
            "VALUE_HEADS": state.value_heads,
            "KEY_DIM": state.key_dim,
            "VALUE_DIM": state.value_dim,
            "RUNS": state.key_heads if op.interleaved else 1,
        }
        keys, values, past = map(power_of_two, (state.key_dim, state.value_dim, state.taps - 1))
        tokens = 1 if batch.is_decoding else max(_FILTERED_TOKENS, past)
        along = rows if batch.is_decoding else rows // tokens + chunks
        self.launch(
            delta_net.convolve,
            (along, 2 * state.key_heads + state.value_heads),
            None,
            *(qkvz, taps, slots.history, mixed, *where, chunks, stride),
            **layout,
            TAPS=state.taps,
            SAVES=MOST_SAVES,
            DECODING=batch.is_decoding,
            TOKENS=tokens,
            PAST=past,
            BLOCK=max(keys, values),
        )
        columns = min(values, max(1, _STATE_ELEMENTS // keys))
        self.launch(
            delta_net.recur,
            (chunks, state.value_heads, cdiv(state.value_dim, columns)),
            None,
            *(mixed, ba, decay_log, step_bias, slots.matrices, *where, stride),
            **layout,
            SAVES=MOST_SAVES,
            BLOCK=keys,
            COLUMNS=columns,
            num_warps=1,
            maxnreg=255,
        )
        grid, given = (rows, cdiv(state.value_heads, _HEADS)), (mixed, qkvz, norm, out, op.eps)
        self.launch(delta_net.gated_norm, grid, None, *given, **layout, HEADS=_HEADS, BLOCK=values)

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
