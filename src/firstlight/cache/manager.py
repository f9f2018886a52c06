"""Allocates, matches prefixes and rolls back, across all of a model's cache groups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from firstlight.cache.pool import Pool
from firstlight.cache.sequence import Sequence
from firstlight.cache.states import Saves, States
from firstlight.graph.cache import BLOCK_TOKENS, blocks_for


class Hit(NamedTuple):
    """What the prefix cache has of a sequence."""

    tokens: int
    blocks: list[list[int]]  # of each group, those that the next token sees
    snapshot: int | None
    parting: int  # the tokens that it would have, were it not for windows and states


def _first_visible(window: int | None, position: int) -> int:
    """The first block that the token at `position` sees."""
    return 0 if window is None else max(0, position + 1 - window) // BLOCK_TOKENS


class CacheManager:
    """Each group has one of `windows`. A model with recurrent layers has `states`, as slots."""

    def __init__(
        self,
        blocks: int,
        windows: tuple[int | None, ...] = (None,),
        states: int = 0,
        prefix_caching: bool = True,
    ) -> None:
        self.pool, self.prefix_caching = Pool(blocks), prefix_caching
        self.states = States(states, prefix_caching) if states else None
        self._windows = windows
        self._sliding = [(group, window) for group, window in enumerate(windows) if window]
        self._tags = [bytes([group]) for group in range(len(windows))]

    @property
    def usage(self) -> float:
        """The share that sequences hold: of the blocks or of the slots, whichever is more."""
        return max(self.pool.usage, self.states.pool.usage if self.states else 0)

    def begin_step(self, running: list[Sequence]) -> None:
        """Takes back the blocks that have fallen behind a window."""
        for group, window in self._sliding:
            for sequence in running:
                first, visible = (
                    sequence.first_held[group],
                    _first_visible(window, sequence.computed),
                )
                for block in reversed(sequence.tables[group][first:visible]):
                    self.pool.release(block)
                sequence.first_held[group] = max(first, visible)
        if self.states:
            self.states.begin_step()

    def match(self, sequence: Sequence) -> Hit:
        """The longest prefix that every group has enough of, and that has a snapshot."""
        limit = len(sequence.tokens) - 1  # the last token must run, for its logits
        if sequence.reusable is not None:
            limit = min(limit, sequence.reusable)
        count = limit // BLOCK_TOKENS if self.prefix_caching else 0
        found = [list[int]() for _ in self._windows]
        for group, window in enumerate(self._windows):
            if window is None:
                found[group] = self._cached(sequence, group, 0, count)
                count = len(found[group])
        parting, snapshot = count * BLOCK_TOKENS, None
        while count:
            if self.states and (snapshot := self.states.snapshot(sequence, count)) is None:
                count -= 1
                continue
            for group, window in self._sliding:
                first = _first_visible(window, count * BLOCK_TOKENS)
                found[group] = self._cached(sequence, group, first, count)
                if first + len(found[group]) < count:
                    count, snapshot = first + len(found[group]), None
                    break
            else:
                break
        return Hit(count * BLOCK_TOKENS, [own[:count] for own in found], snapshot, parting)

    def can_start(self, sequence: Sequence, hit: Hit, step_tokens: int) -> bool:
        """Whether there is room for its whole prompt, so as not to waste half of one."""
        whole = blocks_for(len(sequence.tokens))
        one_step = min(whole, blocks_for(hit.tokens + step_tokens))
        needed = sum(one_step if window else whole for window in self._windows)
        needed -= len(self._windows) * (hit.tokens // BLOCK_TOKENS)
        needed += sum(not self.pool.holders[block] for own in hit.blocks for block in own)
        return needed <= self.pool.free and (not self.states or self.states.has_room(hit.snapshot))

    def attach(self, sequence: Sequence, hit: Hit) -> None:
        sequence.computed, sequence.remembered = hit.tokens, hit.tokens // BLOCK_TOKENS
        sequence.first_held = [sequence.remembered - len(own) for own in hit.blocks]
        each = zip(sequence.first_held, hit.blocks, strict=True)
        sequence.tables = [[0] * first + own for first, own in each]
        for own in hit.blocks:
            for block in own:
                self.pool.share(block)
        if self.states:
            self.states.attach(sequence, hit.snapshot, hit.parting)

    def detach(self, sequence: Sequence) -> None:
        # From the tail, across all groups, so that what is evicted first leaves a usable prefix.
        groups = list(zip(sequence.tables, sequence.first_held, strict=True))
        for index in reversed(range(min(sequence.first_held), len(sequence.tables[0]))):
            for table, first in groups:
                if index >= first:
                    self.pool.release(table[index])
        sequence.tables = []
        if self.states:
            self.states.detach(sequence)

    def capacity(self, sequence: Sequence) -> int:
        """The tokens that it could have, were it given every free block."""
        return (len(sequence.tables[0]) + self.pool.free // len(self._windows)) * BLOCK_TOKENS

    def must_know(self, sequence: Sequence, end: int) -> bool:
        """Whether a snapshot is due there, which cannot be named until its tokens are known."""
        return bool(self.states and self.states.next_snapshot(sequence) == end)

    def advance(self, sequence: Sequence, end: int) -> tuple[int | None, Saves]:
        """Its tokens up to `end` count as computed. Gives its chunk's `state` and `saves`."""
        self._grow(sequence, end)
        slots = self.states.advance(sequence, end) if self.states else (None, [])
        sequence.computed = end
        known = min(end, len(sequence.tokens)) // BLOCK_TOKENS
        if self.prefix_caching and known > sequence.remembered:
            # A backend caches a whole step before it attends, so later work in it may share these.
            for tag, table, held in zip(
                self._tags, sequence.tables, sequence.first_held, strict=True
            ):
                for index in range(max(sequence.remembered, held), known):
                    self.pool.remember(table[index], sequence.prefix_hash(index) + tag)
            sequence.remembered = known
        return slots

    def room_for_draft(self, sequence: Sequence, count: int) -> int:
        """For up to `count` draft tokens after its own, at nobody's cost. Gives how many."""
        end = min(sequence.computed + count, self.capacity(sequence))
        if self.states and (due := self.states.next_snapshot(sequence)):
            end = min(end, due - 1)  # a snapshot is taken only after a token that is certain
        self._grow(sequence, end)
        return end - sequence.computed

    def save_draft(self, sequence: Sequence, tokens: int) -> Saves:
        """What to add to the saves of a chunk that has so many `tokens` with its draft."""
        return self.states.save_draft(sequence, tokens) if self.states else []

    def commit(self, sequence: Sequence, accepted: int, drafted: int) -> None:
        """Counts the `accepted` part of its draft as computed, and rolls the rest back. A state
        cannot be rolled back part of the way, so there that part is computed again."""
        if not self.states or self.states.settle_draft(sequence, accepted == drafted):
            sequence.computed += accepted

    def forget(self, sequence: Sequence) -> None:
        """Nobody may reuse what it has computed."""
        for table, held in zip(sequence.tables, sequence.first_held, strict=False):
            for block in table[held:]:
                self.pool.forget(block)
        if self.states:
            self.states.forget(sequence)

    def forget_all(self) -> None:
        self.pool.forget_all()
        if self.states:
            self.states.pool.forget_all()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[list[list[int]] | None]:
        """Tables for a chunk of one block that belongs to no sequence, if there is room."""
        has_room = self.pool.free >= len(self._windows)
        tables = [[self.pool.allocate()] for _ in self._windows if has_room]
        try:
            yield tables or None
        finally:
            for [block] in tables:
                self.pool.release(block)

    def _cached(self, sequence: Sequence, group: int, first: int, end: int) -> list[int]:
        """Up to the first that is missing."""
        found = []
        for index in range(first, end):
            if (block := self.pool.find(sequence.prefix_hash(index) + self._tags[group])) is None:
                break
            found.append(block)
        return found

    def _grow(self, sequence: Sequence, end: int) -> None:
        for _ in range(len(sequence.tables[0]), blocks_for(end)):
            for table in sequence.tables:
                table.append(self.pool.allocate())
