"""A checkpoint's small files, and typed access to the fields of its JSON ones."""

from __future__ import annotations

import json
import stat
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from firstlight.errors import FirstlightError, refusal, show, size_text

MAX_FILE_BYTES = 128 * 2**20
MAX_DIMENSION = 2**24
REDOWNLOAD = "Download or copy the file again."
_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise refusal(
            "lfs-pointer",
            f"{path} was never downloaded",
            found="a Git LFS pointer",
            expected="the file itself",
            fix="Run `git lfs pull` in that folder.",
        )


def unreadable(path: Path, error: OSError) -> FirstlightError:
    missing = isinstance(error, FileNotFoundError)
    return refusal(
        "missing-file" if missing else "unreadable-file",
        f"{path} cannot be read",
        found=(error.strerror or str(error)).lower(),
        expected="a readable file",
        fix=REDOWNLOAD if missing else "Check the file and its permissions.",
    )


def damaged(path: Path, found: str, expected: str) -> FirstlightError:
    fix = "Correct the file, or download it again."
    return refusal("damaged-file", f"{path} is damaged", found=found, expected=expected, fix=fix)


def regular_size(path: Path) -> int:
    """Reading a pipe or a device might never end."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise OSError("not a regular file")
    return status.st_size


def read_text(path: Path) -> str:
    """Takes whatever Unicode encoding an editor left the file in."""
    try:
        size = regular_size(path)
        if size > MAX_FILE_BYTES:
            raise damaged(path, size_text(size), f"at most {size_text(MAX_FILE_BYTES)}")
        data = path.read_bytes()
    except OSError as error:
        raise unreadable(path, error) from None
    refuse_lfs_pointer(path, data)
    try:
        text = data.decode(json.detect_encoding(data))
        return text.replace("\r\n", "\n") if "\r" in text else text
    except UnicodeDecodeError as error:
        raise damaged(path, f"an invalid byte at offset {error.start}", "UTF-8 text") from None


def parse_object(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except RecursionError:
        raise damaged(path, "values nested too deeply", "a JSON object") from None
    except ValueError as error:
        raise damaged(path, f"invalid JSON ({str(error)[:120]})", "a JSON object") from None
    if not isinstance(value, dict):
        raise damaged(path, show(value), "a JSON object")
    return value


def read_json(path: Path, *, optional: bool = False) -> Config:
    if optional and not path.exists():
        return Config({}, path)
    return Config(parse_object(path, read_text(path)), path)


class Config:
    """A JSON object whose readers refuse a bad value by file and field. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any], path: Path, prefix: str = "") -> None:
        self.values, self.path, self._prefix = values, path, prefix

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def over(self, defaults: Mapping[str, Any]) -> Config:
        """Fills in the keys that the file omits. An explicit null stays null."""
        return Config({**defaults, **self.values}, self.path, self._prefix)

    def with_values(self, /, **values: Any) -> Config:
        return Config({**self.values, **values}, self.path, self._prefix)

    def refuse(self, key: str, expected: str, fix: str | None = None) -> FirstlightError:
        return refusal(
            "bad-config",
            f"{self._prefix}{key} in {self.path} cannot be used",
            found=show(self.values[key]) if key in self else "no value",
            expected=expected,
            fix=fix or "Correct the field, or download the file again.",
        )

    def read(self, key: str, default: Any, test: Callable[[Any], bool], expected: str) -> Any:
        """A default of None makes the field required."""
        if key not in self and default is not None:
            return default
        if not test(self.values.get(key)):
            raise self.refuse(key, expected)
        return self.values[key]

    def count(
        self, key: str, default: int | None = None, *, low: int = 1, high: int = MAX_DIMENSION
    ) -> int:
        def test(value: Any) -> bool:
            return type(value) in (int, float) and low <= value <= high and value == int(value)

        return int(self.read(key, default, test, f"a whole number from {low} to {high:,}"))

    def number(self, key: str, default: float | None = None) -> float:
        def test(value: Any) -> bool:
            return type(value) in (int, float) and 1e-30 < value < 1e30

        return float(self.read(key, default, test, "a number above 0"))

    def switch(self, key: str, default: bool = False) -> bool:
        return bool(self.read(key, default, lambda v: isinstance(v, bool), "true or false"))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self.read(key, default, lambda v: isinstance(v, str), "a string"))

    def texts(self, key: str) -> list[str]:
        def test(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, str) for item in value)

        return list(self.read(key, [], test, "a list of strings"))

    def section(self, key: str) -> Config:
        values = self.read(key, {}, lambda v: isinstance(v, dict), "a JSON object")
        return Config(values, self.path, f"{self._prefix}{key}.")
