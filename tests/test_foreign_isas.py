"""The instruction sets that this processor may lack, on the builds of tools/foreign_builds.sh."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.checkpoints import VARIANTS
from tests.support.oracle import error_ratios
from tests.support.runs import random_tokens

ROOT = Path(__file__).parent.parent
ARM = ROOT / "build/arm"


@pytest.fixture(params=["avx512", "avx512bf16", "neon"])
def run(request):
    isa, env = request.param, dict(os.environ)
    if isa == "neon":
        build, target = ARM, "make test-arm"
        python = ["qemu-aarch64", "-L", ARM / "root", ARM / "root/usr/bin/python3"]
        env["PYTHONPATH"] = f"{ROOT / 'src'}:{ARM / 'packages'}"
    else:
        build, target, python = ROOT / "build/emulated", "make test, on x86-64,", [sys.executable]
    extension = next(build.glob("_native*.so"), None)
    if extension is None:
        pytest.skip(f"`{target}` builds the {isa} kernels for this test")

    def call(name, *arguments, **options):
        job = json.dumps([name, arguments, options | {"cpu_isa": isa}], default=str)
        command = [*python, "-m", "tests.support.foreign", extension]
        return json.loads(subprocess.check_output(command, input=job, text=True, cwd=ROOT, env=env))

    return call


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in VARIANTS), ("mistral", "float16"), ("qwen2", "float32")],
)
def test_logprobs_match_transformers(run, variant, name, dtype):
    tokens, logprobs = run("all_logprobs", variant(name), random_tokens(280), 24, dtype=dtype)
    assert max(error_ratios(variant(name), tokens, np.array(logprobs), 280, dtype)) <= 1


def test_smollm2_matches_transformers(run, smollm2):
    tokens, logprobs = run("all_logprobs", smollm2, [504, 3575, 282, 4649, 314, 7042, 30, 378], 4)
    assert max(error_ratios(smollm2, tokens, np.array(logprobs), 8)) <= 1


@pytest.mark.parametrize("name", ["llama3", "mistral"])
def test_same_bits_in_every_situation(run, variant, name):
    answers = run("answers_by_situation", variant(name))
    assert [name for name, answer in answers.items() if answer != answers["alone"]] == []
