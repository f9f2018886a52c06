"""Which sequences' tokens a GPU is keeping count of for their penalties, and how far."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable


class Histories:
    """A step never has more sequences than there are slots, so the least recent may always go."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held = OrderedDict[Hashable, tuple[int, int]]()
        self.forget_all()

    def advance(self, owner: Hashable, written: int) -> tuple[int, int | None]:
        """Its slot, and how many of its output's tokens are there; None if the slot is new to it.

        The caller must bring the slot up to `written` in the next step.
        """
        counted = None
        if owner in self._held:
            slot, counted = self._held.pop(owner)
        else:
            slot = self._free.pop() if self._free else self._held.popitem(last=False)[1][0]
        self._held[owner] = slot, written
        return slot, counted

    def release(self, owner: Hashable) -> None:
        if owner in self._held:
            self._free.append(self._held.pop(owner)[0])

    def forget_all(self) -> None:
        self._held.clear()
        self._free = list(range(self._slots))
