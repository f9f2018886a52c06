"""Safetensors files: their headers, and their rows a window at a time."""

from __future__ import annotations

import math
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from firstlight.checkpoint import config
from firstlight.errors import Problems, listing, refusal, show

if TYPE_CHECKING:
    from numpy.typing import NDArray

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

# Our name for each stored type, and the NumPy type that carries its bits.
_TYPES = {
    "F64": ("float64", "f8"),
    "F32": ("float32", "f4"),
    "F16": ("float16", "f2"),
    "BF16": ("bfloat16", "u2"),
    "F8_E4M3": ("float8_e4m3", "u1"),
    "F8_E5M2": ("float8_e5m2", "u1"),
    "BOOL": ("bool", "u1"),
    **{f"I{8 * size}": (f"int{8 * size}", f"i{size}") for size in (1, 2, 4, 8)},
    **{f"U{8 * size}": (f"uint{8 * size}", f"u{size}") for size in (1, 2, 4, 8)},
}
_CARRIERS = dict(_TYPES.values())


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    size: int
    # The file holds the transpose of `shape`.
    transposed: bool = False

    def slab(self, index: int, transposed: bool) -> StoredTensor:
        """Entry `index` along the first axis."""
        size, shape = (
            self.size // self.shape[0],
            self.shape[:0:-1] if transposed else self.shape[1:],
        )
        offset = self.offset + index * size
        return StoredTensor(self.name, self.dtype, shape, self.path, offset, size, transposed)

    def array(self) -> NDArray[Any]:
        """A view of the file, which is unmapped when the array is dropped."""
        values = self._map(self.offset, self.size)
        return values.reshape(self.shape[::-1]).T if self.transposed else values.reshape(self.shape)

    def rows(self, first: int, end: int) -> NDArray[Any]:
        if self.transposed:
            return self.array()[first:end]
        row_bytes = self.size // self.shape[0]
        values = self._map(self.offset + first * row_bytes, (end - first) * row_bytes)
        return values.reshape(-1, *self.shape[1:])

    def _map(self, start: int, length: int) -> NDArray[Any]:
        import numpy as np

        skip = start % mmap.ALLOCATIONGRANULARITY
        flags = mmap.MAP_PRIVATE | mmap.MAP_POPULATE
        try:
            with self.path.open("rb") as file:
                _require_length(self.path, os.fstat(file.fileno()).st_size, start + length)
                window = mmap.mmap(
                    file.fileno(), skip + length, flags, mmap.PROT_READ, offset=start - skip
                )
        except OSError as error:
            raise config.unreadable(self.path, error) from None
        return np.frombuffer(window, _CARRIERS[self.dtype], offset=skip)


def _require_length(path: Path, found: int, needed: int) -> None:
    if found < needed:
        raise refusal(
            "truncated-file",
            f"{path} is cut short",
            found=f"{found:,} bytes",
            expected=f"at least {needed:,} bytes",
            fix=config.REDOWNLOAD,
        )


def _is_counts(value: Any) -> bool:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 2**63 for n in value)


def _read_entry(path: Path, name: str, entry: Any, data_start: int) -> StoredTensor:
    fields = entry if isinstance(entry, dict) else {}
    kind, shape, span = (fields.get(key) for key in ("dtype", "shape", "data_offsets"))
    if isinstance(kind, str) and kind in _TYPES and shape is not None and span is not None:
        dtype, carrier = _TYPES[kind]
        if _is_counts(shape) and len(shape) <= 16 and _is_counts(span) and len(span) == 2:
            size = math.prod(shape) * int(carrier[1])
            if size == span[1] - span[0]:
                return StoredTensor(name, dtype, tuple(shape), path, data_start + span[0], size)
    expected = "a known dtype, a shape, and offsets that agree with both"
    raise config.damaged(path, f"tensor {show(name)} as {show(entry)}", expected)


def _read_file(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            file_size = os.fstat(file.fileno()).st_size
            start = file.read(64)
            config.refuse_lfs_pointer(path, start)
            _require_length(path, file_size, 8)
            length = int.from_bytes(start[:8], "little")
            if length > config.MAX_FILE_BYTES:
                raise config.damaged(path, f"the opening {show(start[:16])}", "a safetensors file")
            _require_length(path, file_size, 8 + length)
            file.seek(8)
            header = config.parse_object(path, file.read(length))
    except OSError as error:
        raise config.unreadable(path, error) from None
    header.pop("__metadata__", None)
    tensors = [_read_entry(path, name, entry, 8 + length) for name, entry in header.items()]
    end = 8 + length
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.size)):
        if tensor.offset < end:
            raise config.damaged(path, f"{show(tensor.name)} inside another tensor", "no overlap")
        end = tensor.offset + tensor.size
    _require_length(path, file_size, end)
    return tensors


def weight_files(folder: Path) -> list[str]:
    """The names of the files that should hold the weights, whether or not they are there."""
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    if not (folder / INDEX_FILE).exists():
        return sorted(path.name for path in folder.glob("*.safetensors"))
    index = config.read_json(folder / INDEX_FILE)
    names = index.section("weight_map").values.values()
    if not names or not all(
        isinstance(name, str) and name.isprintable() and Path(name).name == name for name in names
    ):
        raise index.refuse("weight_map", "a map from tensors to files in the same folder")
    return sorted(set(names))


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    names = weight_files(folder)
    if not names:
        suffixes = (".bin", ".pt", ".pth", ".gguf")
        others = sorted(show(path.name) for path in folder.iterdir() if path.suffix in suffixes)
        raise refusal(
            "no-weights",
            f"{folder} has no weights that Firstlight reads",
            found=listing(others) or "no weight files",
            expected=f"{SINGLE_FILE}, or shards with {INDEX_FILE}",
            fix="Use the model's safetensors release. For a small one, add --quantization int4."
            if any(".gguf" in name for name in others)
            else "Use the model's safetensors release, or save it again with transformers.",
        )
    problems = Problems()
    tensors: dict[str, StoredTensor] = {}
    for name in names:
        with problems.gather():
            for tensor in _read_file(folder / name):
                if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                    raise refusal(
                        "duplicate-tensor",
                        f"{show(tensor.name)} is stored twice",
                        found=f"copies in {first.path.name} and {name}",
                        expected="one copy",
                        fix="Remove the files left over from another save.",
                    )
    problems.raise_any()
    return tensors
