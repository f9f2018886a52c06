"""A weight held in its planned kind, and widened each time that it is used."""

from __future__ import annotations

import torch

from firstlight.formats.rows import DenseRows, IntRows, Rows
from firstlight.graph.kinds import Dense, Float8, GroupedInt, Kind, group_count
from firstlight.graph.weights import Weight


class HeldWeight:
    def __init__(self, weight: Weight, kind: Kind) -> None:
        self._kind, self._depth = kind, weight.shape[-1]
        if isinstance(kind, Dense):
            self._values = torch.zeros(weight.shape, dtype=getattr(torch, kind.dtype))
            return
        rows, halved = weight.shape[0], isinstance(kind, GroupedInt) and kind.bits == 4
        self._values = torch.empty(rows, -(-self._depth // (1 + halved)), dtype=torch.uint8)
        self._scales = torch.empty(rows, group_count(self._depth, kind.group))
        self._zeros = torch.empty_like(self._scales)
        self._order = torch.arange(self._depth)

    def load(self, first: int, rows: Rows) -> int:
        """Returns how many values the held type cannot represent."""
        if isinstance(rows, DenseRows):
            values = torch.tensor(rows.as_float32())
            target = self._values[first : first + len(values)].copy_(values)
            return int((target.isinf() & values.isfinite()).sum())
        own = slice(first, first + len(rows.codes))
        self._values[own] = torch.tensor(rows.codes[:, : self._values.shape[1]])
        self._scales[own] = torch.tensor(rows.scales)
        self._order[:] = torch.arange(self._depth)
        if not isinstance(rows, IntRows):
            self._zeros[own] = 0
            return int((self._values[own] & 127 == 127).sum())
        self._zeros[own] = torch.tensor(rows.zeros)
        if rows.order is not None:
            self._order[:] = torch.tensor(rows.order)
        return 0

    def widen(self, rows: slice | list[int] | None = None) -> torch.Tensor:
        rows = slice(None) if rows is None else rows
        kind, values = self._kind, self._values[rows]
        if isinstance(kind, Dense):
            return values.float()
        if isinstance(kind, Float8):
            values = values.view(torch.float8_e4m3fn)
        elif kind.bits == 4:
            values = torch.stack([values & 15, values >> 4], dim=2).flatten(1, 2)[:, : self._depth]
        group = torch.arange(self._depth) // (kind.group or self._depth)
        wide = values.float().sub_(self._zeros[rows][:, group]).mul_(self._scales[rows][:, group])
        return wide[:, self._order.argsort()]
