"""Writes safetensors files a window at a time, into a folder that appears only when it is whole."""

from __future__ import annotations

import fcntl
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from firstlight.checkpoint.headers import INDEX_FILE, SINGLE_FILE
from firstlight.checkpoint.tensors import TYPES
from firstlight.errors import FirstlightError, listing, refusal, show, size_text
from firstlight.exporter.disk import NO_ROOM, write_failure
from firstlight.exporter.pieces import Piece
from firstlight.exporter.schemes import Spec

SHARD_BYTES = 5 * 10**9
_STAGING = ".firstlight-partial"
_STORED = {ours: (theirs, np.dtype(carrier).itemsize) for theirs, (ours, carrier) in TYPES.items()}


def _size(spec: Spec) -> int:
    return math.prod(spec.shape) * _STORED[spec.dtype][1]


def bytes_of(pieces: Sequence[Piece]) -> int:
    return sum(_size(spec) for piece in pieces for spec in piece.specs.values())


def write_weights(folder: Path, pieces: Sequence[Piece], advance: Callable[[int], None]) -> None:
    shards, room = list[list[Piece]](), 0
    for piece in pieces:
        if (size := bytes_of([piece])) > room or not shards:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(piece)
        room -= size
    index: dict[str, str] = {}
    for number, own in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else SINGLE_FILE
        _write_shard(folder / name, own, advance)
        index |= {tensor: name for piece in own for tensor in piece.specs}
    if shards[1:]:
        listed = {"metadata": {"total_size": bytes_of(pieces)}, "weight_map": index}
        (folder / INDEX_FILE).write_text(json.dumps(listed, indent=2))


def _write_shard(path: Path, pieces: Sequence[Piece], advance: Callable[[int], None]) -> None:
    specs = {name: spec for piece in pieces for name, spec in piece.specs.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    places, ends, end = dict[str, int](), dict[str, int](), 0
    # The widest types first, so that every tensor is aligned though there may be no gaps.
    for name, spec in sorted(specs.items(), key=lambda item: -_STORED[item[1].dtype][1]):
        places[name], ends[name] = end, (end := end + _size(spec))
        offsets = [places[name], end]
        header[name] = {
            "dtype": _STORED[spec.dtype][0],
            "shape": spec.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        start = file.write(len(text).to_bytes(8, "little") + text)
        for name, rows in (window for piece in pieces for window in piece.windows()):
            file.seek(start + places[name])
            places[name] += file.write(np.ascontiguousarray(rows).data)
            advance(rows.nbytes)
    if places != ends:
        raise RuntimeError("a tensor was not written to its planned size")


def _bad_output(output: Path, found: str) -> FirstlightError:
    what, expected = f"Nothing can be exported to {output}", "a new or empty folder"
    return refusal("bad-output", what, found=found, expected=expected, fix="Name another --output.")


def _failure(output: Path, error: OSError) -> FirstlightError:
    found, expected, fix = write_failure(error)
    if fix is None:
        return _bad_output(output, found)
    what, fix = f"The export to {output} could not be written", f"{fix} Then run it again."
    if error.errno in NO_ROOM:
        return refusal("disk-full", what, found=found, expected=expected, fix=fix)
    return refusal("bad-output", what, found=found, expected=expected, fix=fix)


def _staging(output: Path) -> Path:
    """A folder that exists may be a mount point, which nothing can be renamed onto."""
    return (
        output / _STAGING if output.is_dir() else output.with_name(f".{output.name[:50]}{_STAGING}")
    )


def check_output(output: Path, size: int) -> None:
    try:
        if os.path.lexists(output) and (names := sorted(set(os.listdir(output)) - {_STAGING})):
            raise _bad_output(output, f"a folder with {listing(map(show, names), 2)}")
        place = next(folder for folder in (output, *output.parents) if folder.exists())
        if not (place.is_dir() and os.access(place, os.W_OK | os.X_OK)):
            raise _bad_output(output, f"{place}, which cannot be written in")
        left = sum(path.stat().st_size for path in _staging(output).glob("*"))
        free = shutil.disk_usage(place).free + left
    except OSError as error:
        raise _failure(output, error) from None
    if size > free:
        what, fix = (
            "The export does not fit on the disk",
            "Free some space there, or export to a larger disk.",
        )
        found = f"{size_text(free)} free in {place}"
        raise refusal("disk-full", what, found=found, expected=size_text(size), fix=fix)


@contextmanager
def appearing(output: Path) -> Iterator[Path]:
    """Gives a hidden folder to fill. A killed export leaves that, and the next one clears it."""
    staging = _staging(output)
    try:
        staging.mkdir(parents=True, exist_ok=True)
        lock = os.open(staging, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                for left in staging.iterdir():
                    shutil.rmtree(left) if left.is_dir() else left.unlink()
                yield staging
                _publish(staging, output)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        finally:
            os.close(lock)
    except BlockingIOError:
        raise _bad_output(output, "another export that is writing it") from None
    except OSError as error:
        raise _failure(output, error) from None


def _publish(staging: Path, output: Path) -> None:
    for path in (path for path in staging.rglob("*") if path.is_file()):
        with path.open("rb") as file:
            os.fsync(file.fileno())
    check_output(output, 0)
    if staging.parent != output:
        staging.rename(output)
        return
    for path in sorted(staging.iterdir(), key=lambda path: path.name == "config.json"):
        path.rename(output / path.name)
