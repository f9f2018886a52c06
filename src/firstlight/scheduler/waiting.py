"""The sequences that wait to run, in a line for each client."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from firstlight.cache import Sequence


class Waiting:
    """Clients are in order of arrival, and so are each one's sequences."""

    def __init__(self) -> None:
        self._lines: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._lines.get(sequence.client, ())

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for line in self._lines.values() for sequence in line)

    def heads(self) -> Iterator[Sequence]:
        """The first of each client's."""
        return (next(iter(line)) for line in self._lines.values())

    def append(self, sequence: Sequence) -> None:
        self._lines.setdefault(sequence.client, OrderedDict())[sequence] = None
        self._count += 1

    def prepend(self, sequence: Sequence) -> None:
        self.append(sequence)
        self._lines[sequence.client].move_to_end(sequence, last=False)
        self._lines.move_to_end(sequence.client, last=False)

    def remove(self, sequence: Sequence) -> None:
        line = self._lines[sequence.client]
        del line[sequence]
        self._count -= 1
        if not line:
            del self._lines[sequence.client]
