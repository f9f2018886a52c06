"""Which of PyTorch's builds have code for which GPUs."""

from __future__ import annotations

from firstlight.errors import Problem
from firstlight.hardware.gpu import Present
from firstlight.hardware.nvml import Build

_LEAST_TORCH = (2, 10)
_ON_THE_CPU = {"backend": "cpu"}


def _install(cuda: str, torch: str = "torch") -> str:
    return f"Run `pip install --force-reinstall '{torch}' --index-url https://download.pytorch.org/whl/cu{cuda}`."


def check_build(build: Build | None, present: Present) -> Problem | None:
    gpu, capability = present.gpu, present.gpu.capability
    lacks_triton = build and not build.has_triton and capability >= (8, 0)
    if build is None or lacks_triton or not (build.cuda or gpu.is_stand_in):
        found = (
            "no torch"
            if build is None
            else "no triton"
            if lacks_triton
            else "a torch for CPUs only"
        )
        fix = (
            "Run `pip install '.[cuda]'` in Firstlight's folder, after removing any torch for CPUs."
        )
        return Problem(
            "missing-extra",
            f"The {gpu.name} needs the cuda extra",
            found,
            "torch with CUDA, and triton",
            fix,
            _ON_THE_CPU,
        )
    if build.cuda is None or gpu.is_stand_in:
        return None
    if build.lacking and capability >= (8, 0):
        return Problem(
            "no-compiler",
            "Triton cannot build the launchers of its kernels",
            build.lacking,
            "a C compiler and Python's headers",
            "On Debian or Ubuntu, run `apt install gcc python3-dev`. CC may name another compiler.",
            _ON_THE_CPU,
        )
    # Volta is in the builds for CUDA 12.6 up to torch 2.14, and in those for 12.8 up to 2.10.
    has_volta = build.cuda < (12, 8) or (build.cuda == (12, 8) and build.torch <= (2, 10))
    expected, fix = "", ""
    if capability < (7, 0):
        expected, fix = "a V100 or later", "Use --backend cpu."
    elif capability < (7, 5) and not has_volta:
        expected, fix = "a build for CUDA 12.6, which has sm_70", _install("126", "torch<2.15")
    elif capability >= (10, 0) and build.cuda < (12, 8):
        expected, fix = (
            "a build for CUDA 12.8 or later",
            _install("130" if present.driver >= 13 else "128"),
        )
    elif build.cuda[0] > present.driver:
        expected = f"a build for CUDA {present.driver}, which is the most that the driver runs"
        fix = _install("128" if capability >= (10, 0) else "126") + " Or update the driver."
    elif build.torch < _LEAST_TORCH:
        expected, fix = (
            "torch {}.{} or later".format(*_LEAST_TORCH),
            "Run `pip install --upgrade torch`.",
        )
    found = "torch {}.{} for CUDA {}.{}, and sm_{}{}".format(*build.torch, *build.cuda, *capability)
    what = f"This PyTorch cannot drive the {gpu.name}"
    return Problem("wrong-build", what, found, expected, fix, _ON_THE_CPU) if expected else None
