"""What the server costs: the batch workload over HTTP, against the same through `LLM`."""

from __future__ import annotations

import argparse
import random
import time
from statistics import median

from benchmarks.contestants import Firstlight
from benchmarks.race import WORKLOADS
from firstlight import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    [work] = [work for work in WORKLOADS if work.name == "batch"]
    llm = LLM(args.model, enable_prefix_caching=False, speculation=False)
    server = Firstlight(args.model, ["--no-enable-prefix-caching", "--no-speculation"])
    params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)

    def offline(prompts: list[list[int]]) -> float:
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - started

    def online(prompts: list[list[int]]) -> float:
        return server.generate(prompts, work.new_tokens).last

    rng, ids, rounds = random.Random(0), range(llm.plan.graph.vocab_size), []
    server.launch()
    try:
        for round_ in range(1 + args.rounds):
            prompts = [rng.choices(ids, k=work.prompt) for _ in range(work.clients)]
            seconds = {way: way(prompts) for way in (offline, online)[:: 1 if round_ % 2 else -1]}
            rounds.append((seconds[offline], seconds[online]))
    finally:
        server.close()
    del rounds[0]  # it warms both up
    rates = (work.clients * work.new_tokens / median(side) for side in zip(*rounds, strict=True))
    costs = sorted(1 - alone / served for alone, served in rounds)
    print("LLM {:.1f} tokens/s, server {:.1f} tokens/s".format(*rates))
    print(f"The server costs {median(costs):.1%} (rounds from {costs[0]:.1%} to {costs[-1]:.1%})")


if __name__ == "__main__":
    main()
