"""Checks the GPU backend on this machine's GPU, and times it. It needs no network or model files.

Under TRITON_INTERPRET=1 the same steps run on CPU tensors at toy sizes, to test this program.
"""

from __future__ import annotations

import argparse
import gc
import importlib.util
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import full_size, gpu_kernel_checks, gpu_model_checks
from benchmarks.gpu_model_checks import DENSE, Trial
from firstlight import LLM, FirstlightError, SamplingParams
from firstlight.hardware import Gpus
from firstlight.hardware.nvml import is_interpreting
from firstlight.planner.figures import bytes_in_turn, operations_a_token
from firstlight.settings import Settings
from firstlight.startup import prepare

_TOY = is_interpreting()
_DEVICE = "cpu" if _TOY else "cuda"
_SECONDS_IN_ALL = 500
_DUMMY: dict[str, Any] = {"backend": "cuda", "load_format": "dummy", "max_model_len": 4096}
_TIMED: list[tuple[str, Any, str]] = [
    *(("Qwen2.5-7B", full_size.QWEN2_5_7B, kind) for kind in ("16-bit", "int4", "fp8")),
    ("Qwen3-30B-A3B", full_size.QWEN3_30B, "16-bit"),
]
# For each kind of weight: prefill as a share of cuBLAS's 16-bit peak, and decode of bandwidth.
_TARGETS = {"16-bit": (0.7, 0.85), "int4": (None, 0.7), "fp8": (1.05, 0.7)}
_QWEN_SAMPLING: dict[str, Any] = {
    "temperature": 0.7,
    "top_p": 0.8,
    "top_k": 20,
    "repetition_penalty": 1.05,
}
# Prompt, decoded tokens, clients, and each client's prompt and output.
_PROMPT, _DECODED, _CLIENTS, _EACH = (8, 3, 2, 2) if _TOY else (2048, 128, 256, 128)
Generate = Callable[[list[list[int]], int], object]


def write_model(folder: Path, config: dict[str, Any]) -> Path:
    full_size.write_tokenizer(full_size.write_config(folder, config), 256)
    return folder


def start(folder: Path, **options: Any) -> LLM:
    gc.collect()
    torch.cuda.empty_cache()
    return LLM(folder, **_DUMMY, **options)


def _best_seconds(work: Callable[[], object], rounds: int = 3) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        if not _TOY:
            torch.cuda.synchronize()
        return time.perf_counter() - started

    return min(once() for _ in range(1 + rounds * (not _TOY)))


def measure_gpu() -> tuple[float, float]:
    """Operations a second in cuBLAS, and bytes a second in a sum."""
    size, count = (64, 2**16) if _TOY else (8192, 2**29)
    square, memory = (
        torch.randn(size, size, device=_DEVICE).half(),
        torch.ones(count, device=_DEVICE),
    )
    flops = 10 * 2 * size**3 / _best_seconds(lambda: [square @ square for _ in range(10)])
    return flops, 10 * 4 * count / _best_seconds(lambda: [memory.sum() for _ in range(10)])


def _seconds(generate: Generate, clients: int, prompt: int, new: int, rounds: int = 1) -> float:
    rng = random.Random(0)
    return _best_seconds(
        lambda: generate([rng.choices(range(256), k=prompt) for _ in range(clients)], new), rounds
    )


def _batch_rate(generate: Generate) -> float:
    return _CLIENTS * _EACH / _seconds(generate, _CLIENTS, _EACH, _EACH)


def rates(generate: Generate) -> dict[str, float]:
    decoding = _seconds(generate, 1, 4, 1 + _DECODED) - _seconds(generate, 1, 4, 1)
    return {
        "prefill": _PROMPT / _seconds(generate, 1, _PROMPT, 1, 2),
        "decode": _DECODED / max(decoding, 1e-9),
        "batch": _batch_rate(generate),
    }


def time_firstlight(folder: Path, kind: str, launched: float) -> dict[str, float]:
    llm = start(
        folder, enable_prefix_caching=False, quantization=None if kind == "16-bit" else kind
    )

    def generate(prompts: list[list[int]], new: int, **sampling: Any) -> object:
        own: dict[str, Any] = {"temperature": 0} | sampling
        params = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False, **own)
        return llm.generate(prompts, params, use_tqdm=False)

    generate([[1, 2, 3, 4]], 1)
    figures = {"first token": time.time() - launched, **rates(generate)}
    figures["sampled"] = _batch_rate(partial(generate, **_QWEN_SAMPLING))
    memory = llm.plan.memory
    # What PyTorch holds, against all that is planned but the context.
    figures["planned"] = memory.total_bytes - memory.reserves["CUDA context"]
    figures["peak"] = 0 if _TOY else torch.cuda.max_memory_reserved()
    return figures | {"bytes": bytes_in_turn(llm.plan), "operations": operations_a_token(llm.plan)}


def time_transformers(folder: Path) -> dict[str, float]:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(_DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    def generate(prompts: list[list[int]], new: int) -> object:
        ids = torch.tensor(prompts, device=_DEVICE)
        return model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=new,
            min_new_tokens=new,
            do_sample=False,
        )

    return rates(generate)


def time_vllm(folder: Path) -> dict[str, float]:
    import vllm

    architecture = {"qwen2": "Qwen2ForCausalLM", "qwen3_moe": "Qwen3MoeForCausalLM"}
    named = architecture[json.loads((folder / "config.json").read_text())["model_type"]]
    llm = vllm.LLM(
        str(folder),
        load_format="dummy",
        max_model_len=4096,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        hf_overrides={"architectures": [named]},
    )

    def generate(prompts: list[list[int]], new: int) -> object:
        params = vllm.SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False
        )
        return llm.generate([{"prompt_token_ids": own} for own in prompts], params, use_tqdm=False)

    return rates(generate)


def in_a_process(engine: str, folder: Path, kind: str, seconds: float) -> dict[str, float] | str:
    """Each engine gets the whole GPU. vLLM gets no network but loopback, as it would use one."""
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu_check",
        "--time",
        engine,
        str(folder),
        kind,
        str(time.time()),
    ]
    env = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
    }
    if engine == "vllm":
        command = [
            "unshare",
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "-",
            *command,
        ]
    try:
        result = subprocess.run(
            ["timeout", "-s", "KILL", f"{max(seconds, 1):.0f}", *command],
            env=env,
            capture_output=True,
            text=True,
        )
    except OSError as error:
        return str(error)
    if result.returncode:
        return "out of time" if result.returncode in (137, -9) else result.stderr.strip()[-600:]
    figures: dict[str, float] = json.loads(result.stdout.splitlines()[-1])
    return figures


def _checks(root: Path) -> Mapping[str, Callable[[], float]]:
    probe = prepare(Settings.read({"model": write_model(root / "probe", DENSE), **_DUMMY}))
    gpus = probe.plan.target
    assert isinstance(gpus, Gpus)
    gpu, models = gpus.gpu, gpu_model_checks.CHECKS
    print(f"{gpus.count} x {gpu.name}, torch {torch.__version__}", flush=True)
    dtype = torch.bfloat16 if gpu.has_bfloat16 else torch.float16
    bench = gpu_kernel_checks.Bench(_DEVICE, dtype, gpu)
    checks = {own.__name__: partial(own, bench) for own in gpu_kernel_checks.CHECKS}
    if len(gpus.present) > 1:
        models = models | gpu_model_checks.TWO_GPU_CHECKS
    trial = Trial(root, _DEVICE, *(((5, 9, 2), 4) if _TOY else ((1500, 70, 1), 12)))
    checks |= {name: partial(own, trial) for name, own in models.items()}
    return {name: checks[name] for name in ("norm", "dense", "sampling")} if _TOY else checks


def check_everything(root: Path) -> bool:
    deadline, failures = time.monotonic() + _SECONDS_IN_ALL, 0

    def report(name: str, value: float, limit: float) -> None:
        nonlocal failures
        failures += not value <= limit
        print(
            f"{'ok    ' if value <= limit else 'FAILED'} {name}: {value:.3g}, at most {limit:.3g}",
            flush=True,
        )

    for name, check in _checks(root).items():
        try:
            report(name, check(), 1)
        except Exception as error:  # the later checks may say more
            failures += 1
            traceback.print_exception(error, file=sys.stdout)
            print(f"FAILED {name}", flush=True)

    flops, bandwidth = measure_gpu()
    print(f"The GPU does {flops / 1e12:.3g} TFLOP/s and reads {bandwidth / 1e9:,.0f} GB/s.")
    gc.collect()
    torch.cuda.empty_cache()
    timed = [("A toy", DENSE, kind) for *_, kind in _TIMED[:2]] if _TOY else _TIMED
    # The first run of the first model fills the kernel cache.
    runs: list[tuple[Any, ...]] = [("firstlight", *own) for own in [*timed[: not _TOY], *timed]]
    peers = filter(importlib.util.find_spec, ("transformers", "vllm"))
    runs += [(peer, *own) for peer in peers for own in timed if own[2] == "16-bit"]
    for engine, model, config, kind in runs:
        name, folder = f"{model} in {kind}", write_model(root / model, config)
        figures = in_a_process(engine, folder, kind, deadline - time.monotonic())
        if isinstance(figures, str):
            failures += engine == "firstlight" and "does not fit" not in figures
            print(f"{name} on {engine} did not run: {figures}", flush=True)
            continue
        print(
            f"{name} on {engine}, in tokens/s:",
            *(f"{k} {figures[k]:,.1f};" for k in ("prefill", "decode", "batch")),
        )
        if engine == "firstlight":
            of_peak = figures["prefill"] * figures["operations"] / flops
            of_bandwidth = figures["decode"] * figures["bytes"] / bandwidth
            of_greedy = figures["sampled"] / figures["batch"]
            prefill, decode = (f" (target {own:.0%})" if own else "" for own in _TARGETS[kind])
            print(
                f"  first token in {figures['first token']:.1f} s (target 10), "
                f"prefill at {of_peak:.0%} of the 16-bit peak{prefill},\n"
                f"  decode at {of_bandwidth:.0%} of bandwidth{decode}, "
                f"a sampled batch at {of_greedy:.0%} of greedy (target 90%)"
            )
            report(
                f"{name}, peak GiB",
                figures["peak"] / 2**30,
                math.ceil(figures["planned"] / 2**20) / 2**10,
            )
    return not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--time", nargs=4, metavar=("ENGINE", "FOLDER", "KIND", "LAUNCHED"), help=argparse.SUPPRESS
    )
    args = parser.parse_args()
    try:
        if args.time:
            engine, path, kind, launched = args.time
            folder = Path(path)
            peers = {"transformers": time_transformers, "vllm": time_vllm}
            print(
                json.dumps(
                    peers[engine](folder)
                    if engine in peers
                    else time_firstlight(folder, kind, float(launched))
                )
            )
            return
        with tempfile.TemporaryDirectory() as root:
            raise SystemExit(not check_everything(Path(root)))
    except FirstlightError as error:
        raise SystemExit("; ".join(problem.one_line() for problem in error.problems)) from None


if __name__ == "__main__":
    main()
