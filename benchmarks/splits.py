"""What a split costs: two ranks of one thread each, against one rank of two threads."""

from __future__ import annotations

import argparse
import random
from statistics import median

from benchmarks.contestants import Firstlight
from benchmarks.race import WORKLOADS

_FLAGS = [
    "--no-enable-prefix-caching",
    "--no-speculation",
    "--max-model-len=1024",
    "--max-num-seqs=16",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--split", choices=["tp", "pp"], default="tp")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    whole = Firstlight(args.model, [*_FLAGS, "--cpu-threads=2"])
    split = Firstlight(args.model, [*_FLAGS, "--cpu-threads=1", f"-{args.split}=2"])
    rng = random.Random(0)
    print(f"| Workload | One rank | `-{args.split} 2` | Ratio (range) |\n|---|---|---|---|")
    try:
        for server in (whole, split):
            server.launch()
            server.generate([[1] * 16], 4)
        for work in WORKLOADS:
            rates: dict[Firstlight, list[float]] = {whole: [], split: []}
            for round_ in range(args.rounds):
                prompts = [rng.choices(range(256), k=work.prompt) for _ in range(work.clients)]
                for server in (whole, split)[:: 1 if round_ % 2 else -1]:
                    rates[server].append(
                        work.tokens_per_second(server.generate(prompts, work.new_tokens))
                    )
            ratios = [b / a for a, b in zip(*rates.values(), strict=True)]
            figures = " | ".join(f"{median(own):.1f}" for own in rates.values())
            spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {work.name} | {figures} | {spread} |", flush=True)
    finally:
        whole.close()
        split.close()


if __name__ == "__main__":
    main()
