"""Each layer's view of the cache: its part of every block, or of every state slot."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from firstlight.graph.cache import (
    BLOCK_TOKENS,
    Cache,
    KVCache,
    RecurrentState,
    block_offsets,
)

Tensor = torch.Tensor


class StateSlots(NamedTuple):
    matrices: Tensor  # [slot, value head, key dimension, value dimension]
    history: Tensor  # [slot, token, channel]: the convolution's latest inputs, oldest first


def pages(caches: Iterable[Cache], blocks: Tensor) -> dict[Cache, Tensor]:
    """`blocks` has a row for each. A layer's pages are [block, head, token, key and value]."""
    return {
        cache: blocks[:, first : first + cache.block_elements()].unflatten(
            1, (cache.heads if isinstance(cache, KVCache) else 1, BLOCK_TOKENS, -1)
        )
        for cache, first in block_offsets(caches, lambda own: own.block_elements()).items()
    }


def state_slots(
    states: Iterable[RecurrentState], slots: Tensor
) -> dict[RecurrentState, StateSlots]:
    """`slots` has a row of float32 for each."""
    found, first = {}, 0
    for state in states:
        matrix = (state.value_heads, state.key_dim, state.value_dim)
        history = (state.taps - 1, state.channels)
        sizes = [torch.Size(matrix).numel(), torch.Size(history).numel()]
        one, other = slots[:, first : first + sum(sizes)].split(sizes, dim=1)
        found[state] = StateSlots(one.unflatten(1, matrix), other.unflatten(1, history))
        first += state.size // slots.itemsize
    return found
