"""The weights' place on the device, and their way into it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from firstlight.backends.codes import decode
from firstlight.backends.cuda.device import CudaDevice
from firstlight.footprints import CudaFootprint
from firstlight.formats.rows import DenseRows, Rows
from firstlight.graph.kinds import Dense, Kind, group_count
from firstlight.graph.weights import Weight


@dataclass(frozen=True, eq=False)
class Stack:
    """Like matrices, one after another and numbered from `first`. A plain weight is a stack of one.

    Packed `values` are [matrix, output, word of codes], and `words` are [matrix, group, output]: a
    float32 scale, with any offset in its low byte.
    """

    kind: Kind
    first: int
    shape: tuple[int, ...]
    values: torch.Tensor
    words: torch.Tensor
    orders: torch.Tensor

    def __len__(self) -> int:
        return len(self.values)

    def widen(self, matrix: int, rows: torch.Tensor | slice) -> torch.Tensor:
        """Some outputs in float32. Input k of the result is `orders[k]`, if there is an order."""
        kind, values = self.kind, self.values[matrix][rows]
        if isinstance(kind, Dense):
            return values.float()
        depth, words = self.shape[1], self.words[matrix].T[rows][:, :, None]
        size, wide = kind.group or depth, decode(kind, values.view(torch.uint8), depth)
        if depth % size:
            wide = torch.nn.functional.pad(wide, (0, -depth % size))
        grouped = wide.unflatten(1, (-1, size))
        if kind.offset:
            grouped, words = grouped.sub_(words & 255), words & -256
        return torch.flatten(grouped.mul_(words.view(torch.float32)), 1)[:, :depth]


class CudaWeights:
    def __init__(self, device: CudaDevice, footprint: CudaFootprint, size: int) -> None:
        self._device, self._footprint = device, footprint
        self.memory, self.taken = device.allocate("weights", size), 0

    def allocate(self, weight: Weight, kind: Kind, count: int = 1, first: int = 0) -> Stack:
        sizes = self._footprint.matrix_parts(weight, kind)
        memory = self.memory[self.taken : self.taken + count * sum(sizes)].view(count, sum(sizes))
        self.taken += memory.numel()
        regions = memory.split(list(sizes), dim=1)

        def shaped(region: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
            size = math.prod(shape) * dtype.itemsize
            own = regions[region][:, :size] if size else self.memory[:0].view(count, 0)
            return (own.view(dtype) if size else own.to(dtype)).view(count, *shape)

        if isinstance(kind, Dense):
            values, none = (
                shaped(0, getattr(torch, kind.dtype), *weight.shape),
                shaped(1, torch.int32, 0),
            )
            return Stack(kind, first, weight.shape, values, none, none)
        rows, depth = weight.shape
        values = shaped(0, torch.int32, rows, -(-kind.code_bytes(depth) // 4))
        words = shaped(1, torch.int32, group_count(depth, kind.group), rows)
        orders = shaped(2, torch.int32, depth * kind.ordered)
        return Stack(kind, first, weight.shape, values, words, orders)

    def copy(self, stack: Stack, matrix: int, first: int, values: torch.Tensor) -> int:
        target = stack.values[matrix, first : first + len(values)].copy_(values)
        if target.dtype != torch.float16 or values.dtype == torch.float16:
            return 0
        return int((target.isinf() & values.isfinite().to(target.device)).sum())

    def load(self, stack: Stack, matrix: int, first: int, rows: Rows) -> int:
        """Returns how many values the held type cannot represent."""
        send = self._device.stream_in
        if isinstance(rows, DenseRows):
            values = send(rows.values).view(getattr(torch, rows.dtype)).view(rows.values.shape)
            return self.copy(stack, matrix, first, values)
        own = slice(first, first + len(rows.codes))
        target = stack.values[matrix, own].view(torch.uint8)
        codes = rows.codes[:, : target.shape[1]]
        target[:, codes.shape[1] :] = 0
        target[:, : codes.shape[1]] = send(codes).view(codes.shape)
        words = np.ascontiguousarray(rows.scales, np.float32).view(np.int32)
        if rows.offsets is not None:
            words = (words + 128) & -256 | rows.offsets.astype(np.int32)
        if rows.order is not None:
            stack.orders[matrix] = send(rows.order).view(torch.int32)
        stack.words[matrix, :, own] = send(words).view(torch.int32).view(words.shape).T
        return rows.nan_count()
