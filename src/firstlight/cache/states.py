"""The slots of recurrent state: one for each running sequence, and snapshots in the rest.

A state serves only its exact position, so a prefix hit needs a snapshot there. One is taken where
a later prompt is likely to part from this one: near the prompt's end, where it has itself parted
from an earlier one, and every so often along the output.
"""

from __future__ import annotations

from firstlight.cache.pool import Pool
from firstlight.cache.sequence import Sequence
from firstlight.graph.cache import BLOCK_TOKENS

SNAPSHOT_TOKENS = 256
# A template ends a prompt with a few tokens that the next turn's history leaves out.
_TEMPLATE_TAIL = 8

Saves = list[tuple[int, int]]  # as a chunk's


class States:
    def __init__(self, slots: int, takes_snapshots: bool) -> None:
        self.pool, self._takes_snapshots = Pool(slots), takes_snapshots
        # The step being scheduled reads or writes these, so nothing else in it may write them.
        self._in_use: list[int] = []
        self._unwritten: set[int] = set()

    def begin_step(self) -> None:
        for slot in self._in_use:
            self.pool.release(slot)
        self._in_use, self._unwritten = [], set()

    def snapshot(self, sequence: Sequence, blocks: int) -> int | None:
        return self.pool.find(sequence.prefix_hash(blocks - 1))

    def has_room(self, snapshot: int | None) -> bool:
        """To start from it. One that this step writes can be read only by the next."""
        is_idle = snapshot is not None and not self.pool.holders[snapshot]
        return snapshot not in self._unwritten and self.pool.free > is_idle

    def attach(self, sequence: Sequence, snapshot: int | None, parting: int) -> None:
        """`parting` is how far the other caches matched an earlier sequence."""
        if snapshot is not None:
            self.pool.share(snapshot)
        sequence.state, sequence.slot = snapshot, self.pool.allocate()
        near_end = (len(sequence.tokens) - _TEMPLATE_TAIL) // BLOCK_TOKENS * BLOCK_TOKENS
        is_worthwhile = parting - sequence.computed > BLOCK_TOKENS
        sequence.landmarks = (near_end, parting) if is_worthwhile else (near_end,)
        sequence.last_snapshot, sequence.passing = sequence.computed, 0

    def detach(self, sequence: Sequence) -> None:
        for slot in {sequence.state, sequence.slot, sequence.draft_slot}:
            if slot is not None:
                self.pool.release(slot)
        sequence.state = sequence.slot = sequence.draft_slot = None

    def next_snapshot(self, sequence: Sequence) -> int | None:
        """The first position beyond its computed tokens at which one is due along the output."""
        following = (sequence.computed // BLOCK_TOKENS + 1) * BLOCK_TOKENS
        due = max(following, sequence.last_snapshot + SNAPSHOT_TOKENS)
        return due if self._takes_snapshots else None

    def advance(self, sequence: Sequence, end: int) -> tuple[int | None, Saves]:
        """The slot that its chunk reads, and those that it writes."""
        assert sequence.slot is not None
        start, source, sequence.state = sequence.computed, sequence.state, sequence.slot
        if source is not None and source != sequence.slot:
            self._in_use.append(source)
        saves = []
        if (due := self.next_snapshot(sequence)) is not None:
            places = {place for place in sequence.landmarks if start < place <= end}
            latest = min(end, len(sequence.tokens)) // BLOCK_TOKENS * BLOCK_TOKENS
            if latest >= max(due, max(places, default=0) + SNAPSHOT_TOKENS):
                # Of those along the way, only the latest is kept.
                if sequence.passing:
                    self._discard(sequence, sequence.passing)
                sequence.passing = latest
                places.add(latest)
            for place in sorted(places):
                sequence.last_snapshot = place
                if (slot := self._take_snapshot(sequence, place)) is not None:
                    saves.append((place - start, slot))
        return source, [*saves, (end - start, sequence.slot)]

    def save_draft(self, sequence: Sequence, count: int) -> Saves:
        """A second slot, for the state after a chunk's draft, if one is free."""
        if not self.pool.free:
            return []
        sequence.draft_slot = self.pool.allocate()
        return [(count, sequence.draft_slot)]

    def settle_draft(self, sequence: Sequence, is_all_right: bool) -> bool:
        """Whether its state is now that after the draft. If not, it is that before."""
        spare, sequence.draft_slot = sequence.draft_slot, None
        if spare is None:
            return False
        if is_all_right and sequence.slot is not None:
            spare, sequence.slot = sequence.slot, spare
            sequence.state = sequence.slot
        self.pool.release(spare)
        return is_all_right

    def forget(self, sequence: Sequence) -> None:
        for place in (*sequence.landmarks, sequence.passing):
            if 0 < place <= min(sequence.computed, len(sequence.tokens)):
                self._discard(sequence, place)

    def _take_snapshot(self, sequence: Sequence, place: int) -> int | None:
        if self.snapshot(sequence, place // BLOCK_TOKENS) is not None or not self.pool.free:
            return None
        slot = self.pool.allocate()
        self.pool.remember(slot, sequence.prefix_hash(place // BLOCK_TOKENS - 1))
        self._in_use.append(slot)
        self._unwritten.add(slot)
        return slot

    def _discard(self, sequence: Sequence, place: int) -> None:
        if (slot := self.snapshot(sequence, place // BLOCK_TOKENS)) is not None:
            self.pool.forget(slot)
