# The extension built from csrc/bindings.cpp.
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Place: TypeAlias = tuple[int, int, int]

class DType(Enum):
    bfloat16 = 0
    float16 = 1
    float32 = 2
    float8_e4m3 = 3

class Finish(Enum):
    store = 0
    add = 1
    gate = 2
    gelu = 3
    gelu_tanh = 4

def supported_isas() -> list[str]: ...

class Device:
    lanes: int
    panel: int
    def __init__(self, isa: str, scratch: _Array | memoryview) -> None: ...
    def progress(self) -> int: ...
    def exercise_arithmetic(self, bits: int, tasks: int, rounds: int, /) -> float: ...
    def exercise_memory(self, rows: memoryview[float], /) -> None: ...

class Exchange:
    rank: int
    def __init__(
        self, memory: _Array, ranks: int, rank: int, swap: Callable[[int, int], None] | None
    ) -> None: ...
    def is_waiting(self) -> bool: ...
    def sum(self, x: _Array, out: _Array, add: bool) -> None: ...
    def gather(self, x: _Array, ends: Sequence[int]) -> None: ...

class Matrix:
    def __init__(
        self,
        device: Device,
        memory: _Array,
        columns: int,
        depth: int,
        dtype: DType = ...,
        bits: int = 0,
        group: int = 0,
        order: _Array | None = None,
        integer_inputs: bool = False,
    ) -> None: ...

def pack_floats(
    device: Device, rows: _Array, dtype: DType, matrix: Matrix, place: _Place, /
) -> int: ...
def pack_scales(
    device: Device, scales: _Array, group: int, matrix: Matrix, place: _Place, /
) -> None: ...
def pack_codes(
    device: Device,
    codes: _Array,
    scales: _Array,
    zeros: _Array,
    group: int,
    matrix: Matrix,
    place: _Place,
    /,
) -> None: ...
def quantize(
    rows: _Array,
    dtype: DType,
    bits: int,
    group: int,
    threads: int,
    codes: _Array,
    scales: _Array,
    zeros: _Array,
    /,
) -> None: ...

class Program:
    def __init__(
        self, device: Device, rows: int, vocab: int, blocks: int, given_width: int, /
    ) -> None: ...
    def embed(self, table: Matrix, first: int, scale: float, out: _Array, /) -> None: ...
    def angles(
        self, frequencies: Sequence[float], axes: Sequence[int], scale: float, out: _Array, /
    ) -> None: ...
    def norm(
        self, x: _Array, weight: _Array, bias: _Array | None, eps: float, out: _Array
    ) -> None: ...
    def interpolate(self, table: Matrix, taps: _Array, out: _Array) -> None: ...
    def fold(self, x: _Array, out: _Array) -> None: ...
    def count_rows(self, folds: int) -> None: ...
    def inject(self, first_column: int, x: _Array) -> None: ...
    def matmul(
        self,
        x: _Array,
        weight: Matrix,
        bias: _Array | None,
        scale: float,
        finish: Finish,
        out: _Array,
    ) -> None: ...
    def adapted_matmul(
        self,
        x: _Array,
        weight: Matrix,
        bias: _Array | None,
        scale: float,
        finish: Finish,
        out: _Array,
        shrink: Sequence[Matrix],
        expand: Sequence[Matrix],
        active: _Array,
        shrunk: _Array,
        expanded: _Array,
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
        causal: bool,
    ) -> None: ...
    def latent_attention(
        self,
        queries: _Array,
        latent: _Array,
        angles: _Array,
        absorbed: _Array,
        out: _Array,
        pages: _Array,
        dtype: DType,
        key_maps: Sequence[Matrix],
        value_maps: Sequence[Matrix],
        norm: _Array,
        eps: float,
        scale: float,
        interleaved: bool,
    ) -> None: ...
    def route(
        self,
        logits: _Array,
        out: _Array,
        bias: _Array | None,
        sigmoid: bool,
        normalize: bool,
        groups: int,
        kept_groups: int,
        group_best: int,
        scale: float,
    ) -> None: ...
    def experts(
        self,
        x: _Array,
        routes: _Array,
        hidden: _Array,
        results: _Array,
        out: _Array,
        gate_up: Sequence[Matrix],
        down: Sequence[Matrix],
        first: int,
        among: int,
    ) -> None: ...
    def keep_drawn(self, buffers: Sequence[_Array], /) -> None: ...
    def sum(self, exchange: Exchange, x: _Array, out: _Array, add: bool, /) -> None: ...
    def logits(
        self,
        x: _Array,
        weight: Matrix,
        scale: float,
        out: _Array,
        exchange: Exchange | None,
        ends: Sequence[int],
    ) -> None: ...
    def step(
        self, chunks: list[Any], /
    ) -> list[tuple[int, float, int, list[int], list[float]]]: ...
    def seconds(self) -> list[float]: ...
