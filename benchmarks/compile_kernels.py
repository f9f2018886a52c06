"""Compiles the GPU kernels for GPUs that need not be here, and checks them against the plan.

The variants are whatever the backend launches for full-size models, as it runs on tensors that
have no memory. It must not run under TRITON_INTERPRET.
"""

from __future__ import annotations

import argparse
import random
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from benchmarks import full_size
from firstlight.backends.cuda.backend import CudaBackend
from firstlight.backends.cuda.device import CudaDevice
from firstlight.checkpoint.source import Source
from firstlight.cli.plan import plan
from firstlight.footprints import tiles
from firstlight.graph.batch import Chunk, Sample, View
from firstlight.graph.cache import blocks_for
from firstlight.hardware.gpu import matching_gpus
from firstlight.planner.assignment import Assignment

_GPUS = {80: "A100 80", 86: "A40", 89: "L40S", 90: "H100", 100: "B200", 120: "5090"}
_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_TYPES |= {torch.int32: "i32", torch.uint8: "u8"}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# The reported models under their own splits, what a refusal may suggest for them, and two hybrids.
_CASES: list[tuple[dict[str, Any], dict[str, Any]]] = [
    (full_size.QWEN2_5_7B, {}),
    (full_size.QWEN2_5_7B, {"quantization": "int4", "kv_cache_dtype": "fp8"}),
    (full_size.QWEN2_5_7B, {"quantization": "int8"}),
    (full_size.DEEPSEEK_V2_AWQ, {"tensor_parallel_size": 4}),
    (full_size.DEEPSEEK_V2, {"tensor_parallel_size": 16, "dtype": "half", "kv_cache_dtype": "fp8"}),
    (full_size.QWEN3_VL_30B | _FP8, {"tensor_parallel_size": 2}),
    (full_size.QWEN3_VL_30B, {"tensor_parallel_size": 2, "quantization": "fp8"}),
    (full_size.QWEN3_VL_30B, {"tensor_parallel_size": 4, "enable_lora": True}),
    (full_size.GEMMA_3_27B, {}),
    (full_size.QWEN3_5_27B | {"full_attention_interval": 2}, {}),
]


class Variant(NamedTuple):
    arch: int
    module: str
    name: str
    signature: tuple[tuple[str, str], ...]
    constants: tuple[tuple[str, Any], ...]
    aligned: tuple[int, ...]
    shared_bytes: int

    def __str__(self) -> str:
        constants = " ".join(f"{name}={value}" for name, value in self.constants)
        return f"sm_{self.arch} {self.name} {self.signature[0][1]} {constants}"


class _NoGroup:
    def sum(self, *_: object) -> None: ...

    gather = sum


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype)


def _variant(
    arch: int, kernel: Any, tile: tiles.Tile | None, arguments: Any, constants: Any
) -> Variant:
    """Specialised as Triton's launcher does it: on ones, and on multiples of 16."""
    signature, aligned = {}, []
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=False)):
        is_tensor = isinstance(value, torch.Tensor)
        signature[parameter.name] = (
            f"*{_TYPES[value.dtype]}" if is_tensor else "fp32" if type(value) is float else "i32"
        )
        if value is None or (type(value) is int and value == 1 and not parameter.do_not_specialize):
            constants = constants | {parameter.name: value}
        address = value.storage_offset() * value.itemsize if is_tensor else value
        if type(address) is int and address % 16 == 0 and not parameter.do_not_specialize:
            aligned.append(index)
    if tile:
        constants = constants | tile.options
    need = tile.shared_bytes if tile else tiles.ROWWISE_SHARED_BYTES
    return Variant(
        arch,
        kernel.fn.__module__,
        kernel.fn.__name__,
        tuple(signature.items()),
        tuple(constants.items()),
        tuple(aligned),
        need,
    )


def _launches(arch: int, folder: Path, options: dict[str, Any]) -> Iterator[tuple[Variant, bool]]:
    """Each with whether it came from a step of decoding. Exits at one that warm-up missed."""
    common = {"load_format": "dummy", "max_model_len": 4096}
    whole = plan(folder, gpu=_GPUS[arch], **common, **options).plan
    assert whole and not whole.fit.problem
    assignment = Assignment.of(whole, 0)
    assert assignment.cuda
    device, found = CudaDevice("meta"), list[Variant]()
    device.download = lambda tensors: lambda: list(map(_zeros_like, tensors))  # type: ignore[method-assign]
    backend = CudaBackend(assignment.rank_plan(Source(folder)), assignment.cuda, device, _NoGroup())  # type: ignore[arg-type]
    backend.program.kernels.launch = lambda kernel, grid, tile, *arguments, **constants: (
        found.append(_variant(arch, kernel, tile, arguments, constants))
    )
    backend.warm_up()
    warm = set(found)

    def launched(work: Callable[[], object]) -> list[Variant]:
        found.clear()
        work()
        if missed := set(found) - warm:
            raise SystemExit(f"A request would wait for {', '.join(map(str, missed))} to compile.")
        return found

    for adapter in (None, 0) if whole.adapter_slots else (None,):
        for sequences, tokens in ((1, 1), (3, 1), (256, 1), (1, 7), (3, 33), (1, 2048)):
            tables = [[0] * blocks_for(tokens)] * len(whole.graph.windows)
            chunk = Chunk([0] * tokens, 0, tables, [Sample(tokens - 1)], adapter=adapter)
            step = partial(backend.start, [chunk] * sequences)
            yield from ((variant, tokens == 1) for variant in launched(step))
    if whole.graph.vision:
        view = View(bytes(3 * 96 * 160), 96, 160, (1, 1, 1), (0, 0, 0))
        yield from ((variant, False) for variant in launched(partial(backend.encode, view)))


def variants(architectures: list[int]) -> dict[Variant, bool]:
    found: dict[Variant, bool] = {}
    with tempfile.TemporaryDirectory() as temporary:
        for config, options in _CASES:
            # Later layers launch nothing new.
            short = {"num_hidden_layers": 2}
            nested = (
                {"text_config": config["text_config"] | short} if "text_config" in config else short
            )
            folder = full_size.write_config(Path(temporary), config | nested)
            for arch in architectures:
                for variant, decodes in _launches(arch, folder, options):
                    found[variant] = decodes or found.get(variant, False)
    return found


def check(variant: Variant, decodes: bool) -> tuple[str, bool]:
    kernel, constants = (
        getattr(import_module(variant.module), variant.name),
        dict(variant.constants),
    )
    options = {
        name: constants.pop(name)
        for name in ("num_warps", "num_stages", "maxnreg")
        if name in constants
    }
    signature = dict(variant.signature) | dict.fromkeys(constants, "constexpr")
    hints = {(index,): [["tt.divisibility", 16]] for index in variant.aligned}
    source = ASTSource(kernel, signature, constants, hints)
    try:
        compiled = triton.compile(source, GPUTarget("cuda", variant.arch, 32), options)
    except Exception as error:
        return f"{variant}: {error} {error.__cause__}", False
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    registers, spilled = (int(re.findall(rf"{key}:(\d+)", usage)[0]) for key in ("REG", "STACK"))
    shared, limit = (
        compiled.metadata.shared,
        tiles.shared_limit(matching_gpus(_GPUS[variant.arch])[0].capability),
    )
    figures = f"shared {shared} of {variant.shared_bytes}, {registers} registers, {spilled} spilled"
    fits = shared <= variant.shared_bytes <= limit
    return f"{variant}: {figures}", fits and not (decodes and spilled)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sample", type=int, help="this many for each kernel that has tiles, and one of each other"
    )
    parser.add_argument("--only", default="", help="a regular expression for the variants")
    parser.add_argument("--arch", nargs="+", type=int, choices=list(_GPUS), default=list(_GPUS))
    args = parser.parse_args()
    every = {
        v: decodes for v, decodes in variants(args.arch).items() if re.search(args.only, str(v))
    }
    chosen = list(every)
    if args.sample:
        random.Random(0).shuffle(chosen)
        # By turns, so that each architecture has its share.
        order = {
            v: sum(o.name == v.name and o.arch == v.arch for o in chosen[:i])
            for i, v in enumerate(chosen)
        }
        by_name = {
            v.name: sorted((o for o in chosen if o.name == v.name), key=order.__getitem__)
            for v in chosen
        }
        chosen = [
            v
            for name, own in by_name.items()
            for v in own[: args.sample if name in ("attend", "matmul") else 1]
        ]
    failures = 0
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for line, passed in pool.map(check, chosen, map(every.__getitem__, chosen)):
            print("ok    " if passed else "FAILED", line, flush=True)
            failures += not passed
    print(f"{len(chosen) - failures} of {len(chosen)} variants passed, of {len(every)} in all")
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
