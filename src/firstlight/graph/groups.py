"""Sorts a model's layers into cache groups."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from firstlight.graph.cache import Cache, lenders
from firstlight.graph.ops import Graph, Op

# Each group costs a block table, in the scheduler and in every step.
MOST_GROUPS = 8

_Groups = list[list[Cache]]


def _elements(group: list[Cache]) -> int:
    return sum(cache.block_elements() for cache in group)


def _groupings(by_window: Mapping[int | None, list[Cache]]) -> Iterator[_Groups]:
    """First a group for each window. Each later grouping divides the largest groups further."""
    counts = dict.fromkeys(by_window, 1)
    while True:
        groups = [own[n :: counts[w]] for w, own in by_window.items() for n in range(counts[w])]
        yield groups
        largest = max(groups, key=_elements)
        if len(groups) >= MOST_GROUPS or len(largest) == 1:
            return
        counts[largest[0].window] += 1


def _cost(groups: _Groups) -> tuple[int, int]:
    """Every block is as large as the largest group's. What grows with the context counts most."""
    block = max(map(_elements, groups))
    return block * sum(group[0].window is None for group in groups), block * len(groups)


def with_cache_groups(graph: Graph) -> Graph:
    """Only layers with the same window share a group, and groups are about equal in bytes."""
    if not graph.caches:
        return graph
    by_window: dict[int | None, list[Cache]] = {}
    kept = lenders(graph.caches)
    for cache in sorted(dict.fromkeys(kept.values()), key=lambda cache: cache.window or 0):
        by_window.setdefault(cache.window, []).append(cache)
    groups = min(_groupings(by_window), key=_cost)
    numbers = {cache: number for number, group in enumerate(groups) for cache in group}

    def numbered(op: Op) -> Op:
        caches = {name: own for name, own in vars(op).items() if isinstance(own, Cache)}
        changes: dict[str, Any] = {
            n: replace(own, group=numbers[kept[own]]) for n, own in caches.items()
        }
        return replace(op, **changes) if changes else op

    layers = tuple(tuple(map(numbered, layer)) for layer in graph.layers)
    return replace(graph, layers=layers, windows=tuple(group[0].window for group in groups))
