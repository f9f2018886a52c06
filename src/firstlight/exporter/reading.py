"""Tensors that are read, not mapped: a mapped file that is cut short kills the process."""

from __future__ import annotations

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstlight.checkpoint import StoredTensor
from firstlight.checkpoint.config import unreadable
from firstlight.checkpoint.tensors import TYPES, require_length

_CARRIERS = dict(TYPES.values())


def _read(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        if len(data := file.read(length)) < length:
            found = min(os.fstat(file.fileno()).st_size, start + len(data))
            require_length(path, found, start + length)
    return data


@lru_cache(3)  # each window of a weight needs an adapter's two factors, and a transposed slab
def _read_whole(path: Path, start: int, length: int, version: tuple[int, int]) -> bytes:
    return _read(path, start, length)


class ReadTensor(StoredTensor):
    __slots__ = ()

    def slab(self, index: int, transposed: bool) -> StoredTensor:
        return ReadTensor(*super().slab(index, transposed))

    def _map(self, start: int, length: int) -> NDArray[Any]:
        try:
            if length < self.size:
                data = _read(self.path, start, length)
            else:
                status = self.path.stat()
                data = _read_whole(self.path, start, length, (status.st_ino, status.st_ctime_ns))
        except OSError as error:
            raise unreadable(self.path, error) from None
        return np.frombuffer(data, _CARRIERS[self.dtype])
