"""A step's chunks as integers on the device, in fixed places that graphs can read."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from firstlight.backends.cuda.device import Device
from firstlight.footprints.cuda import CHUNK_FIELDS, ROW_FIELDS
from firstlight.graph.batch import Chunk
from firstlight.graph.cache import BLOCK_TOKENS, blocks_for


@dataclass(frozen=True)
class Batch:
    """Rows and chunks beyond those of `source` are padding, which caches and attends to nothing."""

    source: list[Chunk]
    is_decoding: bool  # each chunk has one token
    tokens: torch.Tensor
    follows: torch.Tensor  # the last step's draw that gives the token, or -1
    positions: torch.Tensor  # [axis, row]
    slots: torch.Tensor
    adapters: torch.Tensor
    first_rows: torch.Tensor  # one more than there are chunks
    starts: torch.Tensor
    first_blocks: torch.Tensor
    blocks: torch.Tensor


class Batcher:
    def __init__(self, device: Device, memory: torch.Tensor) -> None:
        self._device, self._memory = device, memory.view(torch.int32)
        self._tables: dict[int, tuple[Sequence[int], array[int]]] = {}

    def _table(self, chunk: Chunk) -> array[int]:
        """A sequence's list of blocks only grows, so only what is new is converted."""
        _, table = self._tables.get(id(chunk.blocks)) or (None, array("i"))
        table.extend(chunk.blocks[len(table) :])
        return table

    def upload(self, chunks: list[Chunk], padding: int = 0) -> Batch:
        tables = list(map(self._table, chunks))
        self._tables = {id(c.blocks): (c.blocks, t) for c, t in zip(chunks, tables, strict=True)}
        counts = np.array([len(chunk.token_ids) for chunk in chunks])
        lengths = np.array([blocks_for(chunk.end) for chunk in chunks])
        used = zip(tables, lengths.tolist(), strict=True)
        blocks = np.frombuffer(b"".join(table[:n].tobytes() for table, n in used), np.int32)
        real, rows, width = (
            int(counts.sum()),
            int(counts.sum()) + padding,
            len(chunks) + padding + 1,
        )

        # Each field begins on 16 bytes, or Triton would compile a kernel for each alignment.
        row_stride, chunk_stride = -(-rows // 4) * 4, -(-width // 4) * 4
        sizes = [ROW_FIELDS * row_stride, CHUNK_FIELDS * chunk_stride]
        host = np.full(sum(sizes) + len(blocks), -1, np.int32)
        by_row = host[: sizes[0]].reshape(ROW_FIELDS, -1)
        first_rows, starts, first_blocks = host[sizes[0] : sum(sizes)].reshape(CHUNK_FIELDS, -1)
        host[sum(sizes) :] = blocks
        first_rows[:width] = np.concatenate([[0], counts, np.ones(padding)]).cumsum()
        starts[: len(chunks)] = [chunk.start for chunk in chunks]
        first_blocks[:] = 0
        first_blocks[: len(chunks)] = lengths.cumsum() - lengths

        owner = np.repeat(np.arange(len(chunks)), counts)
        block, place = np.divmod(
            index := np.arange(real) - first_rows[owner] + starts[owner], BLOCK_TOKENS
        )
        by_row[0], by_row[2:5] = 0, 0
        by_row[0, :real] = [token for chunk in chunks for token in chunk.token_ids]
        by_row[1, :real] = np.array([-1 if c.follows is None else c.follows for c in chunks])[owner]
        by_row[2:5, :real] = index
        by_row[5, :real] = blocks[first_blocks[owner] + block] * BLOCK_TOKENS + place
        by_row[6, :real] = np.array([-1 if c.adapter is None else c.adapter for c in chunks])[owner]
        for number, chunk in enumerate(chunks):
            if chunk.positions is not None:
                by_row[2:5, first_rows[number] : first_rows[number + 1]] = chunk.positions

        self._device.upload(host, self._memory[: len(host)])
        own = self._memory[: sizes[0]].view(ROW_FIELDS, -1)[:, :rows]
        firsts, begun, listed = self._memory[sizes[0] : sum(sizes)].view(CHUNK_FIELDS, -1)[
            :, :width
        ]
        return Batch(
            chunks,
            real == len(chunks),
            own[0],
            own[1],
            own[2:5],
            own[5],
            own[6],
            firsts,
            begun,
            listed,
            self._memory[sum(sizes) :],
        )
