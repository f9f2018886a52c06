"""A pool of blocks, or of state slots: who holds each, and which prefix each one remembers."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict


def chain_hash(parent: bytes, token_ids: list[int]) -> bytes:
    """Names a whole prefix. A collision would serve one user's text to another, hence SHA-256."""
    return hashlib.sha256(parent + array("i", token_ids).tobytes()).digest()


class Pool:
    """Hands out blocks that hold nothing, then untouched ones, then the least recently used.

    Its own size follows the blocks that were touched, not the capacity.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.holders: list[int] = []
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.capacity - len(self.holders) + len(self._empty) + len(self._idle)

    @property
    def usage(self) -> float:
        """The share that sequences hold."""
        return 1 - self.free / self.capacity

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif len(self.holders) < self.capacity:
            block = len(self.holders)
            self.holders.append(0)
        else:
            self.forget(next(iter(self._idle)))
            block = self._empty.pop()
        self.holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self.holders[block] += 1

    def release(self, block: int) -> None:
        self.holders[block] -= 1
        if self.holders[block]:
            return
        if block in self._hash_of:
            self._idle[block] = None
        else:
            self._empty.append(block)

    def find(self, prefix: bytes) -> int | None:
        return self._block_of.get(prefix)

    def remember(self, block: int, prefix: bytes) -> None:
        if self._block_of.setdefault(prefix, block) == block:
            self._hash_of[block] = prefix

    def forget(self, block: int) -> None:
        if (prefix := self._hash_of.pop(block, None)) is not None:
            del self._block_of[prefix]
        if block in self._idle:
            del self._idle[block]
            self._empty.append(block)

    def forget_all(self) -> None:
        self._block_of.clear()
        self._hash_of.clear()
        self._empty += self._idle
        self._idle.clear()
