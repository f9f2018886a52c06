"""A batch job's requests, as people save them, read a little at a time."""

from __future__ import annotations

import codecs
import hashlib
import json
import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TextIO

from firstlight.checkpoint.config import regular_size
from firstlight.checkpoint.versions import Watch
from firstlight.errors import FirstlightError, counted, refusal, show, size_text
from firstlight.server.service import MAX_BODY_BYTES

_CHUNK = 2**16
_ARRAY = re.compile(r"\s*\[(?=\s*\{)")
_SPACE, _AFTER_ITEM = re.compile(r"\s*"), re.compile(r"\s*[,\]]")
_EXAMPLE = '{"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "Hi"}}'

# A byte that is not text spoils its own line, and no other.
codecs.register_error("firstlight-mark", lambda error: ("\udc80", error.end))


class Line(NamedTuple):
    """One request: a line of the file, or an item of its array."""

    number: int  # as an editor counts
    ordinal: int  # among the requests
    text: str
    is_whole: bool  # or else it is too long, and this is its start

    def mark(self, model: str = "") -> int:
        """A hash of the request and its place, and perhaps of a model's name."""
        digest = hashlib.sha256(ascii((model, self.ordinal, self.text)).encode()).digest()
        return int.from_bytes(digest[:8], "big")


class Requests:
    """The input as it was when the job began, and whatever has been appended since."""

    def __init__(self, path: Path) -> None:
        self.path, self.total, self._checksum = path, 0, 0
        self.count_again()
        if not self.total:
            raise self._unusable("an empty file", "Check whatever was to write it.")
        if not any(map(_is_request, self)):
            first = next(iter(self))
            raise self._unusable(
                f"{counted(self.total, 'line')}, and no request in any; line {first.number} is "
                f"{show(first.text, 60)}",
                "Write each request on a line of its own, in that form. If they are spread over "
                "several lines, `jq -c .` joins them.",
            )

    def count_again(self) -> None:
        """Refuses if any request that was counted before has changed."""
        self._watch, total, before, checksum = Watch([self.path]), 0, 0, 0
        for total, line in enumerate(self, 1):
            checksum += line.mark()
            before = checksum if total <= self.total else before
        if before != self._checksum:
            raise refusal(
                "batch-file",
                f"{self.path} was rewritten while the job ran",
                found=f"other requests, {total:,} in all",
                expected=f"the {self.total:,} that the job began with",
                fix="Put them back, and run the same command again: the answers so far are kept. "
                "For the new requests, give another file to -o.",
            )
        self.total, self._checksum = total, checksum

    def while_unchanged(self) -> Iterator[Line]:
        """A line that is read during a rewrite might belong to neither version."""
        return takewhile(lambda _: not self._watch.changed(), self)

    def __iter__(self) -> Iterator[Line]:
        try:
            regular_size(self.path)
            with self.path.open("rb") as raw:
                encoding = json.detect_encoding(raw.read(4))
            with self.path.open(encoding=encoding, errors="firstlight-mark") as file:
                if opening := _ARRAY.match(file.read(_CHUNK)):
                    texts = self._items(file, opening.string)
                else:
                    file.seek(0)
                    texts = _lines(file)
                for ordinal, (number, text, is_whole) in enumerate(texts):
                    yield Line(number, ordinal, text, is_whole)
        except OSError as error:
            found = (error.strerror or str(error)).lower()
            raise self._unusable(found, "Give a file, which can be read twice, to -i.") from None

    def _items(self, file: TextIO, text: str) -> Iterator[tuple[int, str, bool]]:
        """Of one JSON array. Nothing after a fault in it can be trusted, so that refuses it all."""
        start, decoder = text.index("["), json.JSONDecoder()  # `start` is a bracket or a comma
        number = 1 + text.count("\n", 0, start)
        while text[start] != "]":
            first = _SPACE.match(text, start + 1).end()  # type: ignore[union-attr]
            try:
                item, end = decoder.raw_decode(text, first)
                if not (after := _AFTER_ITEM.match(text, end)):
                    raise json.JSONDecodeError("Expecting a comma or a closing bracket", text, end)
            except (ValueError, RecursionError) as error:
                held = len(text) - start
                if held < MAX_BODY_BYTES and (more := file.read(max(held, _CHUNK))):
                    text, start = text[start:] + more, 0
                    continue
                number += text.count("\n", start, getattr(error, "pos", first))
                reason = getattr(error, "msg", "too large a number, or too deep a nesting").lower()
                found = f"an array that breaks on line {number}: {reason}"
                fix = f"Correct the array. A request may take up to {size_text(MAX_BODY_BYTES)}."
                raise self._unusable(found, fix) from None
            yield number + text.count("\n", start, first), json.dumps(item), True
            number, start = number + text.count("\n", start, after.end()), after.end() - 1
        if text[start + 1 :].strip() or any(map(str.strip, iter(lambda: file.read(_CHUNK), ""))):
            found = f"more text after the array that ends on line {number}"
            raise self._unusable(found, "Write each request on a line of its own, in that form.")

    def _unusable(self, found: str, fix: str) -> FirstlightError:
        what, expected = f"No requests can be read from {self.path}", f"lines such as {_EXAMPLE}"
        return refusal("batch-file", what, found=found, expected=expected, fix=fix)


def _lines(file: TextIO) -> Iterator[tuple[int, str, bool]]:
    for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
        rest, is_whole = text, True
        while len(rest) == MAX_BODY_BYTES and not rest.endswith("\n"):
            rest, is_whole = file.readline(MAX_BODY_BYTES), False
        # Files that were joined have a byte-order mark wherever one of them began.
        if text := text.strip("\ufeff \t\r\n"):
            yield number, text, is_whole


def _is_request(line: Line) -> bool:
    try:
        return {"custom_id", "url", "body"}.issubset(json.loads(line.text).keys())
    except (ValueError, RecursionError, AttributeError):
        return False
