"""A step's chunks as integers on the device, in fixed places that graphs can read."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from firstlight.backends.cuda.device import CudaDevice
from firstlight.footprints.base import round_up
from firstlight.footprints.cuda import CHUNK_FIELDS, ROW_FIELDS
from firstlight.graph.batch import MOST_SAVES, Chunk
from firstlight.graph.cache import BLOCK_TOKENS, Cache, blocks_for


@dataclass(frozen=True)
class Batch:
    """Rows and chunks beyond those of `source` are padding, which reads and writes no cache."""

    source: list[Chunk]
    is_decoding: bool  # each chunk has one token
    tokens: torch.Tensor
    follows: torch.Tensor  # the last step's sample that gives the token, or -1
    positions: torch.Tensor  # [axis, row]
    adapters: torch.Tensor
    slots: Mapping[int, torch.Tensor]  # by cache group: each row's place among its pages' tokens
    first_rows: torch.Tensor  # one more than there are chunks
    starts: torch.Tensor
    states: torch.Tensor  # the state slot that each chunk begins from, or -1
    saves: torch.Tensor  # [chunk, save, count and slot], filled up with -1
    first_blocks: Mapping[int, torch.Tensor]  # by cache group: where each table is in `blocks`
    blocks: torch.Tensor


class Batcher:
    def __init__(self, device: CudaDevice, memory: torch.Tensor, caches: Iterable[Cache]) -> None:
        self._device, self._memory = device, memory.view(torch.int32)
        self._groups = sorted({cache.group for cache in caches})
        self._tables: dict[int, tuple[Sequence[int], array[int]]] = {}

    def _list_blocks(self, chunks: list[Chunk], lengths: list[int]) -> bytes:
        """Group after group. A table only grows, so only what is new in it is converted."""
        known, self._tables, pieces = self._tables, {}, []
        for group in self._groups:
            for chunk, length in zip(chunks, lengths, strict=True):
                given = chunk.tables[group]
                _, table = self._tables[id(given)] = known.get(id(given)) or (given, array("i"))
                table.extend(given[len(table) :])
                pieces.append(table[:length].tobytes())
        return b"".join(pieces)

    def upload(self, chunks: list[Chunk], padding: int = 0) -> Batch:
        counts = np.array([len(chunk.token_ids) for chunk in chunks])
        lengths = [blocks_for(chunk.end) for chunk in chunks]
        blocks = np.frombuffer(self._list_blocks(chunks, lengths), np.int32)
        real, groups = int(counts.sum()), len(self._groups)
        rows, width = real + padding, len(chunks) + padding + 1

        # Each field begins on 16 bytes, or Triton would compile a kernel for each alignment.
        row_stride, chunk_stride = round_up(rows, 4), round_up(width, 4)
        middle = (ROW_FIELDS + groups) * row_stride
        end = middle + (CHUNK_FIELDS + groups) * chunk_stride

        def fields(memory: Any) -> tuple[Any, Any, Any]:
            by_chunk = memory[middle:end].reshape(-1, chunk_stride)
            saves = by_chunk[: 2 * MOST_SAVES].reshape(-1, MOST_SAVES, 2)
            by_row = memory[:middle].reshape(-1, row_stride)
            return by_row[:, :rows], by_chunk[2 * MOST_SAVES :, :width], saves

        host = np.full(end + len(blocks), -1, np.int32)
        by_row, by_chunk, saves = fields(host)
        (first_rows, starts, states), first_blocks = by_chunk[:3], by_chunk[3:]
        host[end:] = blocks
        first_rows[:] = np.concatenate([[0], counts, np.ones(padding)]).cumsum()
        starts[: len(chunks)] = [chunk.start for chunk in chunks]
        listed = np.tile(lengths, (groups, 1))
        first_blocks[:] = 0
        first_blocks[:, : len(chunks)] = listed.cumsum().reshape(listed.shape) - listed

        owner = np.repeat(np.arange(len(chunks)), counts)
        block, place = np.divmod(
            index := np.arange(real) - first_rows[owner] + starts[owner], BLOCK_TOKENS
        )
        by_row[0], by_row[2:5] = 0, 0
        by_row[0, :real] = [token for chunk in chunks for token in chunk.token_ids]
        by_row[1, :real] = np.array([-1 if c.follows is None else c.follows for c in chunks])[owner]
        by_row[2:5, :real] = index
        by_row[5, :real] = np.array([-1 if c.adapter is None else c.adapter for c in chunks])[owner]
        by_row[6:, :real] = blocks[first_blocks[:, owner] + block] * BLOCK_TOKENS + place
        for number, chunk in enumerate(chunks):
            if chunk.positions is not None:
                by_row[2:5, first_rows[number] : first_rows[number + 1]] = chunk.positions
            if chunk.state is not None:
                states[number] = chunk.state
            if chunk.saves:
                saves[number, : len(chunk.saves)] = chunk.saves

        self._device.upload(host, self._memory[: len(host)])
        by_row, by_chunk, saves = fields(self._memory)
        return Batch(
            source=chunks,
            is_decoding=real == len(chunks),
            tokens=by_row[0],
            follows=by_row[1],
            positions=by_row[2:5],
            adapters=by_row[5],
            slots=dict(zip(self._groups, by_row[6:], strict=True)),
            first_rows=by_chunk[0],
            starts=by_chunk[1],
            states=by_chunk[2],
            saves=saves,
            first_blocks=dict(zip(self._groups, by_chunk[3:], strict=True)),
            blocks=self._memory[end:],
        )
