"""Which device each rank is on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from firstlight.hardware import Cluster, Cpu, Target
from firstlight.planner.dealing import Ranks


class Device(NamedTuple):
    """Memory with a budget of its own: a card, or a machine's RAM."""

    name: str
    total_bytes: int
    free_bytes: int
    cores: int = 1
    seats: int = 1


class Placement(NamedTuple):
    devices: tuple[Device, ...]
    of_rank: tuple[int, ...]

    def ranks_on(self, device: int) -> list[int]:
        return [rank for rank, own in enumerate(self.of_rank) if own == device]


def placements(target: Target, ranks: Ranks) -> list[Placement]:
    """The fastest first. The others spread the ranks further, for when memory is short."""
    if isinstance(target, Cpu):
        ram = Device("RAM", target.total_bytes, target.free_bytes, target.cores)
        return [Placement((ram,), (0,) * ranks.count)]
    if not isinstance(target, Cluster):
        cards = (
            Device(f"GPU {n}", target.total_bytes, target.free_bytes) for n in range(ranks.count)
        )
        return [Placement(tuple(cards), tuple(range(ranks.count)))]
    nodes = tuple(
        Device(n.name, n.cpu.total_bytes, n.cpu.free_bytes, n.cpu.cores, n.seats)
        for n in target.nodes
    )
    found = [
        _seat(nodes, ranks.count, together, by_memory)
        for together, by_memory in (
            (ranks.tensor, False),
            (ranks.tensor, True),
            (1, False),
            (1, True),
        )
    ]
    return [Placement(nodes, seats) for seats in dict.fromkeys(found) if seats]


def _seat(nodes: Sequence[Device], ranks: int, together: int, by_memory: bool) -> tuple[int, ...]:
    """Each run of `together` ranks goes where it gets the most cores, or the most memory.
    Nothing is returned if they cannot all be seated."""
    seated = [0] * len(nodes)

    def portion(index: int) -> float:
        node = nodes[index]
        return (node.free_bytes if by_memory else node.cores) / (seated[index] + together)

    for _ in range(ranks // together):
        roomy = [i for i, node in enumerate(nodes) if seated[i] + together <= node.seats]
        if not roomy:
            return ()
        seated[max(roomy, key=portion)] += together
    return tuple(index for index, count in enumerate(seated) for _ in range(count))
