"""One output's tokens, and how far it has come."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.scheduler.blocks import chain_hash


@dataclass(eq=False, slots=True)
class Sequence:
    """Its owner appends to `tokens`, and sets the fields before `computed`."""

    tokens: list[int]
    # How many leading tokens may come from the prefix cache. None: all that can.
    reusable: int | None = None
    # Sequences share cached prefixes only if their salts are equal.
    salt: bytes = b""
    # By block, what its tokens stand for, where their ids alone do not say.
    marks: Mapping[int, bytes] = field(default_factory=dict)
    # The positions at which the vision encoder must run, in order.
    images: tuple[int, ...] = ()
    # It takes one of the slots for adapters, and shares prefixes only with its own kind.
    adapter: bytes | None = None
    # Who asked for it. A client with many sequences gives way to the others.
    client: Hashable = None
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

    @property
    def backlog(self) -> int:
        """The tokens that it has yet to compute. While it decodes, that is at most one."""
        return len(self.tokens) - self.computed

    def prefix_hash(self, block: int) -> bytes:
        while len(self.hashes) <= block:
            start = len(self.hashes) * BLOCK_TOKENS
            parent = self.hashes[-1] if self.hashes else self._root()
            parent += self.marks.get(len(self.hashes), b"")
            self.hashes.append(chain_hash(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self.hashes[block]

    def _root(self) -> bytes:
        return chain_hash(chain_hash(self.salt, []) + chain_hash(self.adapter or b"", []), [])
