"""The vision encoder's latest outputs, which stand in for the tokens of images."""

from __future__ import annotations

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from firstlight.graph.batch import Chunk, View
from firstlight.request.images import MultimodalInputs, Span

if TYPE_CHECKING:
    from firstlight.formats.rows import Floats


class Features:
    """Runs the vision encoder when a chunk first needs a view, and keeps the latest results."""

    def __init__(self, encode: Callable[[View], Floats], tokens: int) -> None:
        self._encode, self._room = encode, tokens
        self._kept: OrderedDict[bytes, Floats] = OrderedDict()
        self.seconds = 0.0  # that the latest view took

    def forget_all(self) -> None:
        self._room += sum(map(len, self._kept.values()))
        self._kept.clear()

    def fill(self, chunk: Chunk, own: MultimodalInputs) -> None:
        if own.positions:
            last = len(own.positions[0]) - 1
            later = range(max(chunk.start, last) - last, chunk.end - last)
            chunk.positions = [
                axis[chunk.start : min(chunk.end, last)] + [axis[-1] + n for n in later]
                for axis in own.positions
            ]
        overlaps = ((s, max(s.first, chunk.start), min(s.end, chunk.end)) for s in own.spans)
        chunk.embeddings = [
            (first - chunk.start, self._of(span)[first - span.first : end - span.first].copy())
            for span, first, end in overlaps
            if first < end
        ]

    def _of(self, span: Span) -> Floats:
        if span.digest not in self._kept:
            while self._kept and self._room < span.end - span.first:
                self._room += len(self._kept.popitem(last=False)[1])
            began = time.monotonic()
            self._kept[span.digest] = self._encode(span.view)
            self.seconds = time.monotonic() - began
            self._room -= span.end - span.first
        self._kept.move_to_end(span.digest)
        return self._kept[span.digest]
