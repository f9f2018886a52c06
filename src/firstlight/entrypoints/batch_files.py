"""A batch job's two files: requests as people save them, and answers that survive a crash."""

from __future__ import annotations

import codecs
import fcntl
import hashlib
import json
import os
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from firstlight.checkpoint.config import regular_size
from firstlight.entrypoints.openai.service import MAX_BODY_BYTES, Json
from firstlight.errors import FirstlightError, refusal

_ROW_START = b'{"id":"batch_req_'
_ROW = re.compile(re.escape(_ROW_START) + rb'([0-9]{1,12})_([0-9a-f]{16})"')
_SYNC_SECONDS = 1.0

# A byte that is not text spoils its own line, and no other.
codecs.register_error("firstlight-mark", lambda error: ("\udc80", error.end))


class Line(NamedTuple):
    number: int  # as an editor counts
    ordinal: int  # among the lines that are not blank
    text: str | None  # None if it is too long
    mark: int  # a hash of the job, the ordinal and the text

    @property
    def row_id(self) -> str:
        return f"batch_req_{self.ordinal}_{self.mark:016x}"


def _file_problem(path: Path, error: OSError, fix: str) -> FirstlightError:
    found, expected = (error.strerror or str(error)).lower(), "a file on this machine"
    return refusal("batch-file", f"{path} cannot be used", found=found, expected=expected, fix=fix)


def read_lines(path: Path, job: str) -> Iterator[Line]:
    """`job` names the model, so that two models' answers never end up in one file."""
    try:
        regular_size(path)
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with path.open(encoding=encoding, errors="firstlight-mark") as file:
            ordinal = 0
            for number, text in enumerate(iter(lambda: file.readline(MAX_BODY_BYTES), ""), 1):
                rest, whole = text, True
                while len(rest) == MAX_BODY_BYTES and not rest.endswith("\n"):
                    rest, whole = file.readline(MAX_BODY_BYTES), False
                # Files that were joined have a byte-order mark wherever one of them began.
                if text := text.strip("\ufeff \t\r\n"):
                    digest = hashlib.sha256(ascii((job, ordinal, text)).encode()).digest()
                    yield Line(
                        number, ordinal, text if whole else None, int.from_bytes(digest[:8], "big")
                    )
                    ordinal += 1
    except OSError as error:
        raise _file_problem(path, error, "Give a file, which can be read twice, to -i.") from None


class Answers:
    """Each row's id says which line it answers, so the file itself records what has been done."""

    def __init__(self, path: Path, requests: Path, job: str) -> None:
        self.total = sum(1 for _ in read_lines(requests, job))
        self._path, self._file = path, self._open(path)
        self._synced = time.monotonic()
        try:
            if path.samefile(requests):
                raise self._unrelated("the input file")
            self._done = bytearray(-(-self.total // 8))
            self.kept = self.failed = 0
            if self._is_regular:
                self._resume(requests, job)
        except BaseException:
            self.close()
            raise

    def _open(self, path: Path) -> BinaryIO:
        self._is_new = not os.path.lexists(path)
        try:
            file = path.open("ab", buffering=0)
            self._is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        except OSError as error:
            raise _file_problem(path, error, "Give another file to -o.") from None
        try:
            if self._is_regular:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            busy = OSError("another job is writing to it")
            raise _file_problem(path, busy, "Let that job end, or stop it.") from None
        except OSError:
            pass  # some network file systems have no locks
        return file

    def _unrelated(self, found: str) -> FirstlightError:
        return refusal(
            "unrelated-output",
            f"{self._path} is not this job's output, and was left alone",
            found=found,
            expected="a new file, or answers to these same lines from this same model",
            fix="Give another file to -o.",
        )

    def _resume(self, requests: Path, job: str) -> None:
        marks = good_bytes = 0
        with self._path.open("rb") as file:
            while start := file.readline(64):
                if not (row := _ROW.match(start)) and not _is_torn(start, file):
                    raise self._unrelated(f"other text on line {self.kept + 1}")
                text = start if start.endswith(b"\n") else start + file.readline()
                if not (row and text.endswith(b"\n")):
                    break
                try:
                    self.failed += msgspec.json.decode(text)["error"] is not None
                except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
                    raise self._unrelated(f"a damaged row on line {self.kept + 1}") from None
                ordinal = int(row[1])
                if ordinal >= self.total or self.has(ordinal):
                    raise self._unrelated("answers to lines that the input does not have")
                self._done[ordinal >> 3] |= 1 << (ordinal & 7)
                self.kept, good_bytes, marks = (
                    self.kept + 1,
                    good_bytes + len(text),
                    marks + int(row[2], 16),
                )
        if self.kept and marks != sum(
            line.mark for line in read_lines(requests, job) if self.has(line.ordinal)
        ):
            raise self._unrelated("answers to other lines, or from another model")
        self._file.truncate(good_bytes)

    def has(self, ordinal: int) -> bool:
        return ordinal < self.total and bool(self._done[ordinal >> 3] >> (ordinal & 7) & 1)

    def add(self, line: Line, row: Json) -> None:
        data = memoryview(msgspec.json.encode({"id": line.row_id, **row}) + b"\n")
        try:
            while data:
                data = data[self._file.write(data) :]
            if self._is_regular and time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()
        except OSError as error:
            fix = "Make room, and run the same command again. It goes on from here."
            raise _file_problem(self._path, error, fix) from None
        self.failed += row["error"] is not None

    def close(self, discard_if_empty: bool = True) -> None:
        if self._is_regular and discard_if_empty and self._is_new and not self._path.stat().st_size:
            self._path.unlink()
        self._file.close()


def _is_torn(start: bytes, file: BinaryIO) -> bool:
    """Whether the file ends in the middle of a row's id. A power cut can leave zeros after it."""
    begun = start.rstrip(b"\0")
    is_ours = _ROW_START.startswith(begun) or re.fullmatch(
        re.escape(_ROW_START) + rb"[0-9a-f_]*", begun
    )
    return bool(is_ours) and not any(
        block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")
    )
