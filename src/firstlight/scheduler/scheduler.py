"""Continuous batching, first come first served.

There is no prefill or decode phase. A sequence has some tokens and has computed some of them, and
each step spends a budget on closing the gaps. Chunked prompts, prefix hits and resuming after
preemption are all that one case.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from firstlight.graph.cache import BLOCK_TOKENS, blocks_for
from firstlight.scheduler.blocks import BlockPool, chain_hash

# With fewer, a step spends more on reading its weights than on using them.
_LEAST_PIPELINE_TOKENS = 96


@dataclass(eq=False, slots=True)
class Sequence:
    """Its owner appends to `tokens`, and sets the five fields after it."""

    tokens: list[int]
    # How many leading tokens may come from the prefix cache. None: all that can.
    reusable: int | None = None
    # Sequences share cached prefixes only if their salts are equal.
    salt: bytes = b""
    # By block, what its tokens stand for, where their ids alone do not say.
    marks: Mapping[int, bytes] = field(default_factory=dict)
    # It takes one of the slots for adapters, and shares prefixes only with its own kind.
    adapter: bytes | None = None
    # Its next token may be computed before its owner has appended it.
    runs_ahead: bool = False
    computed: int = 0
    # How many tokens the prefix cache supplied when it first ran.
    reused: int | None = None
    # Entries before `first_held` fell out of the window and are no longer this sequence's.
    blocks: list[int] = field(default_factory=list)
    first_held: int = 0
    remembered: int = 0  # of its blocks, by the prefix cache
    hashes: list[bytes] = field(default_factory=list)

    def prefix_hash(self, block: int) -> bytes:
        while len(self.hashes) <= block:
            start = len(self.hashes) * BLOCK_TOKENS
            parent = self.hashes[-1] if self.hashes else self._root()
            parent += self.marks.get(len(self.hashes), b"")
            self.hashes.append(chain_hash(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.hashes[block]

    def _root(self) -> bytes:
        return chain_hash(chain_hash(self.salt, []) + chain_hash(self.adapter or b"", []), [])


class Work(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(
        self,
        *,
        blocks: int,
        max_sequences: int,
        step_tokens: int,
        window: int | None = None,
        prefix_caching: bool = True,
        max_adapters: int = 0,
        depth: int = 1,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.running: list[Sequence] = []
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        # Whether the last step left any sequence waiting.
        self.is_blocked = False
        self._max_sequences = max_sequences
        self._step_tokens = step_tokens
        self._window, self._depth = window, depth
        self._max_adapters = max_adapters
        self.prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            del self.waiting[sequence]
            self.is_blocked &= bool(self.waiting)
        else:
            self.running.remove(sequence)
            self._release(sequence, len(sequence.blocks))

    def schedule(self) -> list[Work]:
        """The next step. Its tokens count as computed from now on, so it must then be run, after
        any earlier step. A sequence sits out until its last step has given it a token, unless
        it runs ahead."""
        for sequence in self.running:
            self._release(sequence, self._first_visible_block(sequence.computed))
        step: list[Work] = []
        budget, seats = self._portions()
        preemptions, index = self.preemptions, 0
        while budget and len(step) < seats and index < len(self.running):
            sequence = self.running[index]
            ahead = sequence.runs_ahead and sequence.computed == len(sequence.tokens)
            end = min(len(sequence.tokens) + ahead, sequence.computed + budget)
            if blocks_for(end) - len(sequence.blocks) > self.pool.free:
                self._preempt_newest()
                continue
            index += 1
            if end > sequence.computed:
                budget -= end - sequence.computed
                step.append(self._advance(sequence, end))
        # Whatever was just preempted is first in line, and would only be preempted again.
        while budget and len(step) < seats and self.waiting and self.preemptions == preemptions:
            sequence = next(iter(self.waiting))
            if len(self.running) == self._max_sequences or not self._admit(sequence):
                break
            end = min(len(sequence.tokens), sequence.computed + budget)
            budget -= end - sequence.computed
            step.append(self._advance(sequence, end))
        self.is_blocked = bool(self.waiting)
        return step

    def make_room(self, sequence: Sequence, count: int) -> int:
        """For up to `count` guessed tokens after its own, at nobody's cost. They count as computed
        only once the owner has found them right, and has said so."""
        capacity = (len(sequence.blocks) + self.pool.free) * BLOCK_TOKENS
        count = min(count, capacity - sequence.computed)
        while len(sequence.blocks) < blocks_for(sequence.computed + count):
            sequence.blocks.append(self.pool.allocate())
        return count

    def _portions(self) -> tuple[int, int]:
        """A step's tokens and sequences. A pipeline's work is cut so that every stage has some."""
        if self._depth == 1:
            return self._step_tokens, self._max_sequences
        active = [*self.running, *islice(self.waiting, self._max_sequences - len(self.running))]
        backlog = sum(len(sequence.tokens) - sequence.computed for sequence in active)
        tokens = max(_LEAST_PIPELINE_TOKENS, -(-backlog // (2 * self._depth)))
        return min(tokens, self._step_tokens), -(-len(active) // self._depth)

    def _first_visible_block(self, position: int) -> int:
        return 0 if self._window is None else max(0, position + 1 - self._window) // BLOCK_TOKENS

    def _advance(self, sequence: Sequence, end: int) -> Work:
        start, sequence.computed = sequence.computed, end
        while len(sequence.blocks) < blocks_for(end):
            sequence.blocks.append(self.pool.allocate())
        if self.prefix_caching:
            # A backend caches a whole step before it attends, so later work in it may share these.
            known = min(end, len(sequence.tokens)) // BLOCK_TOKENS
            for block in range(max(sequence.remembered, sequence.first_held), known):
                self.pool.remember(sequence.blocks[block], sequence.prefix_hash(block))
            sequence.remembered = known
        return Work(sequence, start, end)

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        limit = len(sequence.tokens) - 1  # the last token must run, for its logits
        if sequence.reusable is not None:
            limit = min(limit, sequence.reusable)
        hits: list[int] = []
        for index in range(limit // BLOCK_TOKENS if self.prefix_caching else 0):
            if (block := self.pool.find(sequence.prefix_hash(index))) is None:
                break
            hits.append(block)
        return hits

    def _admit(self, sequence: Sequence) -> bool:
        """Starts a sequence only if its whole prompt has room, so as not to waste half of one."""
        if sequence.adapter is not None:
            # Those behind it wait too, or a popular adapter could keep it out for ever.
            in_use = {other.adapter for other in self.running} - {None, sequence.adapter}
            if len(in_use) >= self._max_adapters:
                return False
        hits = self._cached_prefix(sequence)
        computed = len(hits) * BLOCK_TOKENS
        first_held = self._first_visible_block(computed)
        end = len(sequence.tokens)
        if self._window is not None:
            end = min(end, computed + self._step_tokens)
        idle_hits = sum(self.pool.holders[block] == 0 for block in hits[first_held:])
        if blocks_for(end) - len(hits) + idle_hits > self.pool.free:
            return False
        for block in hits[first_held:]:
            self.pool.share(block)
        sequence.blocks, sequence.first_held, sequence.computed = hits, first_held, computed
        sequence.remembered = len(hits)
        if sequence.reused is None:
            sequence.reused = computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def forget_all(self) -> None:
        """Nothing in the cache is valid any more. Sequences will compute theirs again."""
        while self.running:
            self._preempt_newest()
        self.pool.forget_all()

    def _preempt_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence, len(sequence.blocks))
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)
        self.preemptions += 1

    def _release(self, sequence: Sequence, end: int) -> None:
        if end > sequence.first_held:
            # Last block first, so that a prefix is evicted from its tail and stays usable.
            for block in reversed(sequence.blocks[sequence.first_held : end]):
                self.pool.release(block)
            sequence.first_held = end
