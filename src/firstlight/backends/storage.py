"""Gives torch's memory back and takes it again, with every view of it still valid."""

from __future__ import annotations

from collections.abc import Iterable

import torch


class Releasable:
    """It resizes storages, which needs nothing special of a driver. Their addresses do change."""

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._sizes = [(own := t.untyped_storage(), own.nbytes()) for t in tensors]
        self._kept: list[torch.UntypedStorage] = []
        self._is_held = True
        self.size = sum(size for _, size in self._sizes)

    def release(self, keep: bool = False) -> None:
        """With `keep`, the contents wait in the host's memory."""
        if not keep:
            self._kept = []
        elif self._is_held:
            self._kept = [torch.UntypedStorage(size).copy_(own) for own, size in self._sizes]
        for storage, _ in self._sizes:
            storage.resize_(0)
        self._is_held = False
        torch.cuda.empty_cache()

    def restore(self, zeroed: bool = False) -> None:
        """If the device refuses, it is left released."""
        if self._is_held:
            return
        try:
            for storage, size in self._sizes:
                storage.resize_(size)
        except RuntimeError:
            self.release(keep=True)
            raise
        for index, (storage, _) in enumerate(self._sizes):
            if self._kept:
                storage.copy_(self._kept[index])
            elif zeroed:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
        self._kept, self._is_held = [], True
