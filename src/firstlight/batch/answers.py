"""A batch job's answers. Each row's id says which line it answers, so they survive a crash."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from firstlight.batch.model import Fingerprints
from firstlight.batch.requests import Line, Requests
from firstlight.errors import FirstlightError, refusal
from firstlight.exporter.disk import write_failure
from firstlight.server.service import Json

_ROW_START = b'{"id":"batch_req_'
_ROW = re.compile(re.escape(_ROW_START) + rb'([0-9]{1,12})_([0-9a-f]{16})"')
_SYNC_SECONDS = 1.0
_GO_ON = "The same command then goes on from here."


class _Body(msgspec.Struct):
    model: str | None = None


class _Response(msgspec.Struct):
    body: _Body


class _Fields(msgspec.Struct):
    response: _Response
    error: Json | None
    # Version 0.1.0 wrote none, and hashed the model's name into the id.
    fingerprint: str | None = None


class _Row(NamedTuple):
    text: bytes
    ordinal: int
    mark: int
    fields: _Fields


class _Ordinals:
    """A set, in one bit for each line."""

    def __init__(self) -> None:
        self._bits = bytearray()

    def add(self, ordinal: int) -> None:
        self._bits += bytes(max(0, (ordinal >> 3) + 1 - len(self._bits)))
        self._bits[ordinal >> 3] |= 1 << (ordinal & 7)

    def __contains__(self, ordinal: int) -> bool:
        place = ordinal >> 3
        return place < len(self._bits) and bool(self._bits[place] >> (ordinal & 7) & 1)


def row_id(line: Line) -> str:
    return f"batch_req_{line.ordinal}_{line.mark():016x}"


class Answers:
    """`count`, `failed`, `done` and `models` describe the rows that are kept."""

    def __init__(self, path: Path, requests: Requests, model_name: str) -> None:
        self.path, self._requests, self._model_name = path, requests, model_name
        self._is_new, self._synced = not os.path.lexists(path), time.monotonic()
        self.count = self.failed = self._dropped = self._whole_bytes = 0
        self.done = _Ordinals()
        self.models: set[tuple[str | None, str | None]] = set()  # served names and fingerprints
        with self._writing():
            if path.exists() and path.samefile(requests.path):
                raise self._unrelated("the input file")
            self._file = self._open(path)
        status = os.fstat(self._file.fileno())
        self._is_regular, self._size = stat.S_ISREG(status.st_mode), status.st_size

    def _open(self, path: Path) -> BinaryIO:
        file = path.open("ab", buffering=0)
        try:
            if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            fix = "Let that job end, or stop it."
            raise self._unusable("another job that is writing to it", fix) from None
        except OSError:
            pass  # some network file systems have no locks
        return file

    def survey_rows(self, keep_errors: bool = True) -> None:
        """Reads the file, and refuses it unless each row answers its line of the input."""
        if not self._is_regular:
            return
        with self._writing():
            self._require_untouched()
            if self._matches(keep_errors):
                return
            if keep_errors and self._matches(keep_errors=False):
                fix = "Add --retry-failed, to answer them as they are now."
                raise self._unrelated("errors for lines that have since changed", fix)
        raise self._unrelated("answers to other lines, or from another model")

    def _matches(self, keep_errors: bool) -> bool:
        """Sums stand in for the lists of hashes, which would grow with the input."""
        self.count = self.failed = self._dropped = self._whole_bytes = marks = 0
        self.done, self.models, named = _Ordinals(), set(), _Ordinals()
        for text, ordinal, mark, fields in self._rows():
            self._whole_bytes += len(text)
            if fields.error and not keep_errors:
                self._dropped += 1
                continue
            if ordinal >= self._requests.total or ordinal in self.done:
                return False
            self._record(ordinal, fields.error)
            marks += mark
            if fields.fingerprint is None:
                named.add(ordinal)
            if not fields.error:
                self.models.add((fields.response.body.model, fields.fingerprint))
        return not self.count or marks == sum(
            line.mark(self._model_name if line.ordinal in named else "")
            for line in self._requests
            if line.ordinal in self.done
        )

    def _rows(self) -> Iterator[_Row]:
        """The whole ones. Only the last can have been cut short."""
        with self.path.open("rb") as file:
            for number, start in enumerate(iter(lambda: file.readline(64), b""), 1):
                if not (row := _ROW.match(start)) and not _is_torn(start, file):
                    raise self._unrelated(f"other text on line {number}")
                text = start if start.endswith(b"\n") else start + file.readline()
                if not (row and text.endswith(b"\n")):
                    return
                try:
                    fields = msgspec.json.decode(text, type=_Fields)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    fix = "Delete that line, and its request is answered again."
                    raise self._unrelated(f"a damaged row on line {number}", fix) from None
                yield _Row(text, int(row[1]), int(row[2], 16), fields)

    def require_model(self, model: Fingerprints) -> None:
        for name, fingerprint in self.models:
            if fingerprint and (parts := model.differences(name, fingerprint)):
                raise self._unrelated(
                    f"answers from a model that differs in its {' and '.join(parts)}",
                    "Name that model again, at the same revision and with the same options, or "
                    "give another file to -o.",
                )

    def tidy(self) -> None:
        """Removes a row that was cut short, and any errors that are not kept."""
        if not self._is_regular:
            return
        with self._writing():
            self._require_untouched()
            if self._dropped:
                self._rewrite()
            else:
                self._file.truncate(self._whole_bytes)
            self._size = os.fstat(self._file.fileno()).st_size

    def _rewrite(self) -> None:
        """Into another file, which takes this one's place only when it is whole."""
        real = self.path.resolve()
        partial = real.with_name(f".{real.name[:50]}.firstlight-partial")
        file = self._open(partial)
        try:
            shutil.copymode(real, partial)
            with partial.open("wb") as copy:
                copy.writelines(row.text for row in self._rows() if not row.fields.error)
            os.fsync(file.fileno())
            partial.replace(real)
            file, self._file = self._file, file
        finally:
            file.close()
            partial.unlink(missing_ok=True)

    def add(self, line: Line, row: Json) -> None:
        data = memoryview(msgspec.json.encode({"id": row_id(line), **row}) + b"\n")
        with self._writing():
            self._require_untouched()
            while data:
                written = self._file.write(data)
                data, self._size = data[written:], self._size + written
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()
        self._record(line.ordinal, row["error"])

    def sync(self) -> None:
        """A network disk may say only now that it is full."""
        if self._is_regular:
            with self._writing():
                os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self, discard_if_empty: bool) -> None:
        # Whatever stopped the job is the thing to report.
        with contextlib.suppress(OSError, FirstlightError), self._file:
            if discard_if_empty and self._is_new and self._is_regular and not self._size:
                self._require_untouched()
                self.path.unlink()

    def _record(self, ordinal: int, error: Json | None) -> None:
        self.done.add(ordinal)
        self.count, self.failed = self.count + 1, self.failed + bool(error)

    def _require_untouched(self) -> None:
        """A lock binds only other jobs, and only on some file systems."""
        if not self._is_regular:
            return
        status = os.fstat(self._file.fileno()) if self.path.exists() else None
        if status is None:
            found = "that it was deleted or moved"
        elif not os.path.samestat(status, self.path.stat()):
            found = "that another file has taken its place"
        elif status.st_size != self._size:
            how = "cut it short" if status.st_size < self._size else "written to it"
            found = f"that another program has {how}"
        else:
            return
        fix = "Run the same command again. It answers each line that the file lacks."
        raise self._unusable(f"{found} while the job ran", fix)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            found, expected, fix = write_failure(error)
            fix = f"{fix} {_GO_ON}" if fix else "Give another file to -o."
            raise self._unusable(found, fix, expected) from None

    def _unusable(
        self, found: str, fix: str, expected: str = "a file for this job alone"
    ) -> FirstlightError:
        what = f"Answers cannot be written to {self.path}"
        return refusal("batch-file", what, found=found, expected=expected, fix=fix)

    def _unrelated(self, found: str, fix: str = "Give another file to -o.") -> FirstlightError:
        what = f"{self.path} is not this job's output, and was left alone"
        expected = "a new file, or answers to these same lines from this same model"
        return refusal("unrelated-output", what, found=found, expected=expected, fix=fix)


def _is_torn(start: bytes, file: BinaryIO) -> bool:
    """Whether the file ends in the middle of a row's id. A power cut can leave zeros after it."""
    begun = start.rstrip(b"\0")
    is_ours = _ROW_START.startswith(begun) or re.fullmatch(
        re.escape(_ROW_START) + rb"[0-9a-f_]*", begun
    )
    return bool(is_ours) and not any(
        block.strip(b"\0") for block in iter(lambda: file.read(2**20), b"")
    )
