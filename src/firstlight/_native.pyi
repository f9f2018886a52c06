# The extension built from csrc/bindings.cpp.
from collections.abc import Sequence
from enum import Enum
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]

class DType(Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2

class Finish(Enum):
    store = 0
    add = 1
    gate = 2

def supported_isas() -> list[str]: ...

class Device:
    lanes: int
    panel: int
    def __init__(self, isa: str, scratch: _Array) -> None: ...
    def pack(
        self, rows: _Array, dtype: DType, matrix: Matrix, first: int, interleaved: int, turn: int, /
    ) -> int: ...
    def exercise_arithmetic(self, tasks: int, rounds: int, /) -> float: ...
    def exercise_memory(self, rows: _Array, /) -> None: ...

class Matrix:
    def __init__(
        self, device: Device, memory: _Array, dtype: DType, columns: int, depth: int
    ) -> None: ...

class Program:
    def __init__(
        self, device: Device, rows: int, vocab: int, blocks: int, hidden: int, /
    ) -> None: ...
    def embed(self, table: Matrix, out: _Array, /) -> None: ...
    def angles(
        self, frequencies: Sequence[float], axes: Sequence[int], scale: float, out: _Array, /
    ) -> None: ...
    def norm(self, x: _Array, weight: _Array, eps: float, out: _Array, /) -> None: ...
    def matmul(
        self, x: _Array, weight: Matrix, bias: _Array | None, finish: Finish, out: _Array
    ) -> None: ...
    def attention(
        self,
        qkv: _Array,
        angles: _Array,
        out: _Array,
        pages: _Array,
        dtype: DType,
        heads: int,
        kv_heads: int,
        head_dim: int,
        window: int | None,
        scale: float,
        query_norm: _Array | None,
        key_norm: _Array | None,
        eps: float,
    ) -> None: ...
    def keep_drawn(self, buffers: Sequence[_Array], /) -> None: ...
    def logits(self, x: _Array, weight: Matrix, out: _Array, /) -> None: ...
    def step(
        self, chunks: list[Any], /
    ) -> list[tuple[int, float, int, list[int], list[float]]]: ...
    def seconds(self) -> list[float]: ...
