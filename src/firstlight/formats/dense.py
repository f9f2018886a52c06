"""Weights stored as plain floats."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from firstlight.checkpoint import StoredTensor

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True)
class DenseRows:
    """Rows of a part from `first` onwards. NumPy has no bfloat16, so those come as uint16."""

    first: int
    values: NDArray[Any]
    dtype: str

    def as_float32(self) -> NDArray[np.float32]:
        if self.dtype == "bfloat16":
            widened: NDArray[np.float32] = (self.values.astype("u4") << 16).view("f4")
            return widened
        return self.values.astype("f4")


@dataclass(frozen=True)
class DenseSource:
    tensor: StoredTensor

    def read(self, max_bytes: int) -> Iterator[DenseRows]:
        for first, values in self.tensor.windows(max_bytes):
            yield DenseRows(first, values, self.tensor.dtype)
