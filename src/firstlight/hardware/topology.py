"""Divides this machine's cores among ranks, so that each keeps to its own caches and memory."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from firstlight.hardware.cgroup import read_text


def physical_cores(allowed: Iterable[int], root: Path = Path("/")) -> list[tuple[str, list[int]]]:
    """Each core's NUMA node and its hardware threads, in order of node."""
    cores: dict[tuple[str, object], list[int]] = {}
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((path.name for path in folder.glob("node[0-9]*")), "")
        siblings = read_text(folder / "topology/thread_siblings_list") or cpu
        cores.setdefault((node, siblings), []).append(cpu)
    return sorted((node, threads) for (node, _), threads in cores.items())


def divide_cores(cores: list[tuple[str, list[int]]], ranks: int) -> list[list[int]]:
    """The CPUs for each rank, or none if there are too few to divide. Memory follows, since a page
    lands on the node that first writes it."""
    by_node = [[threads for _, threads in own] for _, own in groupby(cores, lambda core: core[0])]
    each, uneven = divmod(ranks, len(by_node))
    if uneven or min(map(len, by_node)) < len(cores) // ranks * each:
        by_node, each = [[threads for _, threads in cores]], ranks
    if len(cores) < ranks:
        return [[] for _ in range(ranks)]
    return [
        [cpu for core in own[len(own) * i // each : len(own) * (i + 1) // each] for cpu in core]
        for own in by_node
        for i in range(each)
    ]
