"""Tells one version of a file from another: quickly by its stamp, or exactly by its content."""

from __future__ import annotations

import contextlib
import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from firstlight.checkpoint.config import regular_size, unreadable

# A file of this size is hashed only once, and its digest is kept in the user's cache.
REMEMBERED_BYTES = 64 * 2**20


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Watch:
    """Notices which files have been written, replaced, made or removed since it began."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}

    def changed(self) -> list[Path]:
        return [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]


def file_digest(path: Path) -> bytes:
    """The SHA-256 of a file."""
    try:
        if regular_size(path) < REMEMBERED_BYTES:
            return _read_digest(path)
        # A copy can be given the old time of modification, but never the old ctime.
        version = ascii((os.path.realpath(path), _stamp(path), path.stat().st_ctime_ns))
        cache = Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))
        kept = cache / "firstlight/digests" / hashlib.sha256(version.encode()).hexdigest()
        with contextlib.suppress(OSError):
            if len(digest := kept.read_bytes()) == 32:
                return digest
        digest = _read_digest(path)
    except OSError as error:
        raise unreadable(path, error) from None
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(digest)
    return digest


def _read_digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.digest()
