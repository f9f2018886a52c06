"""Times `firstlight plan` and a refused `firstlight serve`, from launch to exit."""

from __future__ import annotations

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import full_size

_ROUNDS = 7
_TWO_NODES = ["--gpu=V100 32GB", "-tp=16", "--dtype=half", "--max-model-len=8192"]
_FOUR_GPUS = ["--gpu=A40", "-tp=4", "--max-model-len=4096"]


def _time(words: list[str], status: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        result = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(_ROUNDS))


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        config = full_size.write_config(root / "config", full_size.DEEPSEEK_V2)
        models = {
            "plain": (full_size.DEEPSEEK_V2, 100_002),
            "awq": (full_size.DEEPSEEK_V2_AWQ, 100_002),
            "qwen": (full_size.QWEN2_5_7B, 151_665),
        }
        for name, (values, tokens) in models.items():
            folder = full_size.write_config(root / name, values)
            full_size.write_sparse_shards(folder, full_size.entries(folder))
            full_size.write_tokenizer(folder, tokens)
        plain, awq, qwen = (root / name for name in models)
        cases = [
            ("DeepSeek-V2's config, 8 H200", ["plan", config, "--gpu=H200", "-tp=8"], 0),
            ("DeepSeek-V2's config, 16 V100: refused", ["plan", config, *_TWO_NODES], 2),
            ("Qwen2.5-7B, RTX 3090", ["plan", qwen, "--gpu=3090"], 0),
            ("DeepSeek-V2, 16 V100: refused", ["plan", plain, *_TWO_NODES], 2),
            ("DeepSeek-V2 in AWQ, 4 A40", ["plan", awq, *_FOUR_GPUS], 0),
            (
                "`serve` refuses DeepSeek-V2 in AWQ",
                ["serve", awq, "--port=0", "--gpu-memory-utilization=0.01"],
                2,
            ),
        ]
        print(f"| Case | Seconds, median of {_ROUNDS} |\n|---|---|")
        print(f"| Python alone | {_time(['-c', 'pass'], 0):.2f} |")
        for label, words, status in cases:
            print(f"| {label} | {_time(['-m', 'firstlight', *map(str, words)], status):.2f} |")


if __name__ == "__main__":
    main()
