"""What a layer remembers of earlier tokens."""

from __future__ import annotations

from dataclasses import dataclass

BLOCK_TOKENS = 32


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


@dataclass(frozen=True, eq=False)
class KVCache:
    """Keys and values. With a `window`, a token sees only that many, itself included.

    If it is not `causal`, a token sees all of its chunk, and nothing is kept for a later step.
    """

    heads: int
    head_dim: int
    window: int | None = None
    causal: bool = True

    def block_elements(self, value_align: int = 1) -> int:
        value_dim = -(-self.head_dim // value_align) * value_align
        return BLOCK_TOKENS * self.heads * (self.head_dim + value_dim)


@dataclass(frozen=True, eq=False)
class LatentCache:
    """One latent of `rank` for all the heads' keys and values, and one rotated key."""

    rank: int
    rope_dim: int
    window: None = None
    causal: bool = True

    @property
    def head_dim(self) -> int:
        return self.rank + self.rope_dim

    def block_elements(self, value_align: int = 1) -> int:
        return BLOCK_TOKENS * -(-self.head_dim // value_align) * value_align


Cache = KVCache | LatentCache
