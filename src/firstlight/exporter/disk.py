"""Why a write failed, for exports and batch jobs alike."""

from __future__ import annotations

import errno
from typing import NamedTuple

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Failure(NamedTuple):
    found: str
    expected: str
    fix: str | None  # None where the path itself is at fault


def write_failure(error: OSError) -> Failure:
    found = (error.strerror or str(error)).lower()
    if error.errno == errno.EFBIG:
        fix = "Raise `ulimit -f`, or use a file system that takes larger files than FAT's 4 GiB."
        return Failure("a limit on the size of one file", "room for it all", fix)
    if error.errno in NO_ROOM:
        found = "a full disk" if error.errno == errno.ENOSPC else "a disk quota that is used up"
        return Failure(found, "room for it all", "Free some space on that disk.")
    if error.errno in (errno.EIO, errno.ESTALE):
        return Failure(found, "a disk that works", "Check that disk, or its mount.")
    return Failure(found, "a place that can be written to", None)
