"""The Triton kernels, in the interpreter and through the compiler."""

import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl

from benchmarks.gpu_kernel_checks import CHECKS, Bench
from firstlight.backends.cuda.kernels import float8
from firstlight.backends.cuda.torch_ops import TorchOps
from firstlight.footprints.tiles import ATTENTION_BLOCKS
from tests.support.matrix import rest


# Few blocks split the keys a few ways, and the interpreter is slow to run a GPU's worth.
@pytest.mark.parametrize(
    ("path", "blocks"), [("triton", 16), rest("triton", ATTENTION_BLOCKS), ("torch", 0)]
)
@pytest.mark.parametrize("check", CHECKS)
def test_each_kernel_against_its_definition(check, path, blocks):
    bench = Bench("cpu", torch.float16, (8, 6), blocks)
    if path == "torch":
        bench.kernels = TorchOps(bench.device)
    assert check(bench) < 1


@pytest.mark.parametrize("check", CHECKS)
def test_each_check_fails_if_nothing_is_launched(check):
    bench = Bench("cpu", torch.float16, (8, 6))
    bench.kernels.launch = lambda *_, **__: None
    assert check(bench) > 10


@triton.jit
def _there_and_back(values, codes, back, SIZE: tl.constexpr):
    lane = tl.arange(0, SIZE)
    narrowed = float8.narrow(tl.load(values + lane))
    tl.store(codes + lane, narrowed)
    tl.store(back + lane, float8.widen(narrowed))


def test_float8_is_exact_for_every_float16():
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).float().nan_to_num()
    codes, back = torch.empty(2**16, dtype=torch.uint8), torch.empty(2**16)
    _there_and_back[(1,)](values, codes, back, SIZE=2**16)
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert torch.equal(codes, expected.view(torch.uint8)) and torch.equal(back, expected.float())


def run(module, *words, **env):
    command = [sys.executable, "-m", module, *words]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("architectures", [(90,), rest((80, 86, 89, 90, 100, 120))], ids=str)
def test_a_sample_of_variants_compiles_within_its_shared_memory_and_registers(architectures):
    flags = [f"--sample={len(architectures)}", "--arch", *map(str, architectures)]
    text = run("benchmarks.compile_kernels", *flags, TRITON_INTERPRET="0")
    kernels = [f"sm_{arch} {name}" for arch in architectures for name in ("attend", "matmul")]
    assert all(kernel in text for kernel in kernels)


@pytest.mark.exhaustive
def test_the_check_for_real_gpus_runs_through():
    text = run("benchmarks.gpu_check")
    assert all(words in text for words in ("ok     dense", "of bandwidth", "on transformers, in"))
