"""The weights' place on the device, and their way into it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch

from firstlight.backends.codes import decode
from firstlight.backends.cuda.device import CudaDevice
from firstlight.footprints import CudaFootprint
from firstlight.footprints.cuda import code_bytes
from firstlight.footprints.tiles import INT4_BLOCK
from firstlight.formats.rows import DenseRows, Rows
from firstlight.graph.kinds import Dense, Kind, group_count
from firstlight.graph.weights import Weight


@dataclass(frozen=True, eq=False)
class Stack:
    """Like matrices, one after another and numbered from `first`. A plain weight is a stack of one.

    Packed `values` are [matrix, output, code], or for 4 bits words of four (see `INT4_BLOCK`).
    `words` are [matrix, group, output]: a float32 scale, with any offset in its low byte.
    """

    kind: Kind
    first: int
    shape: tuple[int, ...]
    values: torch.Tensor
    words: torch.Tensor
    orders: torch.Tensor
    memory: torch.Tensor  # the bytes of all the above

    def __len__(self) -> int:
        return len(self.values)

    def widen(self, matrix: int, rows: torch.Tensor | slice) -> torch.Tensor:
        """Some outputs in float32. Input k of the result is `orders[k]`, if there is an order."""
        kind, values = self.kind, self.values[matrix][rows]
        if isinstance(kind, Dense):
            return values.float()
        depth, words = self.shape[1], self.words[matrix].T[rows][:, :, None]
        if kind.element.bits == 4:
            planes = [values.unflatten(1, (-1, INT4_BLOCK // 4)) >> 4 * j & 15 for j in range(4)]
            wide = torch.stack(planes, dim=2).flatten(1)[:, :depth].float()
        else:
            wide = decode(kind, values, depth)
        size = kind.group or depth
        if depth % size:
            wide = torch.nn.functional.pad(wide, (0, -depth % size))
        grouped = wide.unflatten(1, (-1, size))
        if kind.offset:
            grouped, words = grouped.sub_(words & 255), words & -256
        return torch.flatten(grouped.mul_(words.view(torch.float32)), 1)[:, :depth]


def lay_out(
    footprint: CudaFootprint,
    memory: torch.Tensor,
    weight: Weight,
    kind: Kind,
    count: int,
    first: int,
) -> Stack:
    """At the start of `memory`."""
    sizes = footprint.matrix_parts(weight, kind)
    memory = memory[: count * sum(sizes)]
    regions = memory.view(count, sum(sizes)).split(list(sizes), dim=1)

    def shaped(region: int, dtype: torch.dtype, *shape: int) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        own = regions[region][:, :size] if size else memory[:0].view(count, 0)
        return (own.view(dtype) if size else own.to(dtype)).view(count, *shape)

    if isinstance(kind, Dense):
        values, none = (
            shaped(0, getattr(torch, kind.dtype), *weight.shape),
            shaped(1, torch.int32, 0),
        )
        return Stack(kind, first, weight.shape, values, none, none, memory)
    (rows, depth), unit = weight.shape, torch.int16 if kind.element.bits == 4 else torch.uint8
    values = shaped(0, unit, rows, code_bytes(kind, depth) // unit.itemsize)
    words = shaped(1, torch.int32, group_count(depth, kind.group), rows)
    orders = shaped(2, torch.int32, depth * kind.ordered)
    return Stack(kind, first, weight.shape, values, words, orders, memory)


def _interleave(codes: torch.Tensor) -> None:
    """Reorders rows of 4-bit codes in place, from two inputs a byte to the kernels' blocks."""
    planes = codes.unflatten(1, (-1, 2, 2, INT4_BLOCK // 8))
    even, odd = planes[:, :, :, 0], planes[:, :, :, 1]
    words = torch.stack([even & 15 | odd << 4, even >> 4 | odd & 240], dim=2)
    codes.unflatten(1, (-1, INT4_BLOCK // 8, 2, 2)).copy_(words.permute(0, 1, 4, 2, 3))


class CudaWeights:
    def __init__(self, device: CudaDevice, footprint: CudaFootprint, size: int) -> None:
        self._device, self._footprint = device, footprint
        self.memory, self.taken = device.allocate("weights", size), 0

    def take(self, size: int) -> torch.Tensor:
        self.taken += size
        return self.memory[self.taken - size : self.taken]

    def allocate(self, weight: Weight, kind: Kind, count: int = 1, first: int = 0) -> Stack:
        memory = self.take(count * self._footprint.weight_bytes(weight, kind))
        return lay_out(self._footprint, memory, weight, kind, count, first)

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
        if rows.kind.element.bits == 4:
            _interleave(target)
        words = np.ascontiguousarray(rows.scales, np.float32).view(np.int32)
        if rows.offsets is not None:
            words = (words + 128) & -256 | rows.offsets.astype(np.int32)
        if rows.order is not None:
            stack.orders[matrix] = send(rows.order).view(torch.int32)
        stack.words[matrix, :, own] = send(words).view(torch.int32).view(words.shape).T
        return rows.nan_count()
