"""Races Firstlight against llama.cpp. `docs/performance.md` has the method."""

from __future__ import annotations

import argparse
import hashlib
import random
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.contestants import Contestant, Firstlight, LlamaCpp, Timing
from benchmarks.gguf_file import write_gguf
from benchmarks.limits import Limits, measure_limits
from firstlight.checkpoint import locate
from firstlight.engine.startup import Startup, prepare
from firstlight.footprints import CpuFootprint
from firstlight.planner import Plan
from firstlight.settings import Settings

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
_GGUF_FOLDER = Path("build/gguf")
_CHECK_TEXT = "One, two, three, four, five, six,"


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    prompt: int
    new_tokens: int

    def tokens_per_second(self, timing: Timing) -> float:
        if self.name == "prefill":
            return self.prompt / timing.first
        if self.name == "decode":
            return (self.new_tokens - 1) / (timing.last - timing.first)
        return self.clients * self.new_tokens / timing.last

    def ceiling(self, plan: Plan, limits: Limits) -> float:
        first = limits.least_seconds(plan, self.clients, 0, self.prompt)
        later = range(self.prompt, self.prompt + self.new_tokens - 1)
        rest = sum(limits.least_seconds(plan, self.clients, at, at + 1) for at in later)
        return self.tokens_per_second(Timing(first, first + rest, []))


WORKLOADS = [
    Workload("prefill", 1, 512, 1),
    Workload("decode", 1, 16, 65),
    Workload("batch", 16, 128, 64),
]


def _gguf_for(model: str) -> Path:
    folder = locate(model, None).folder.resolve()
    target = _GGUF_FOLDER / f"{hashlib.sha256(bytes(folder)).hexdigest()[:16]}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        write_gguf(folder, target)
    return target


class Race:
    def __init__(self, startup: Startup, ours: Firstlight, peer: LlamaCpp, rounds: int) -> None:
        self.startup, self.ours, self.peer, self.rounds = startup, ours, peer, rounds
        self.results: dict[tuple[str, Contestant], list[float]] = defaultdict(list)
        self._random = random.Random(0)

    def order(self, round_: int) -> list[Contestant]:
        """Each goes first in turn, so that a drift in the machine's speed favours neither."""
        return [self.ours, self.peer] if round_ % 2 else [self.peer, self.ours]

    def launches(self) -> None:
        prompt = self.startup.tokenizer.encode(_CHECK_TEXT)
        for round_ in range(1 + self.rounds):
            for engine in self.order(round_):
                started = time.perf_counter()
                engine.launch()
                engine.generate([prompt], 1)
                if round_:  # the first round brings the files into memory
                    self.results["launch", engine].append(time.perf_counter() - started)
                engine.close()

    def check_same_model(self) -> None:
        prompt = self.startup.tokenizer.encode(_CHECK_TEXT)
        ours, theirs = (engine.generate([prompt], 6).tokens for engine in (self.ours, self.peer))
        if ours != theirs:
            raise SystemExit(f"The engines disagree on an easy prompt: {ours} and {theirs}.")

    def workload(self, work: Workload) -> None:
        def prompts() -> list[list[int]]:
            ids = range(self.startup.plan.graph.vocab_size)
            return [self._random.choices(ids, k=work.prompt) for _ in range(work.clients)]

        def peer_rate(flash: bool) -> float:
            self.peer.flash_attention = flash
            return work.tokens_per_second(self.peer.generate(trial, 1 + work.new_tokens // 4))

        # This warms both up, and gives llama.cpp whichever attention suits the workload better.
        trial = [prompt[: 512 // work.clients] for prompt in prompts()]
        self.peer.flash_attention = max((True, False), key=peer_rate)
        self.ours.generate(trial[:1], 1)
        for round_ in range(self.rounds):
            same = prompts()
            for engine in self.order(round_):
                rate = work.tokens_per_second(engine.generate(same, work.new_tokens))
                self.results[work.name, engine].append(rate)

    def run(self, workloads: list[Workload]) -> None:
        self.launches()
        self.ours.launch()
        self.peer.launch()
        try:
            self.check_same_model()
            for work in workloads:
                self.workload(work)
            for engine in (self.ours, self.peer):
                self.results["memory", engine].append(engine.peak_bytes() / 2**20)
        finally:
            self.ours.close()
            self.peer.close()

    def row(self, name: str, label: str, digits: int) -> str:
        ours, theirs = self.results[name, self.ours], self.results[name, self.peer]
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        figures = "".join(f"{median(values):>12,.{digits}f}" for values in (ours, theirs))
        return f"{label:<24}{figures}{median(ratios):>7.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def race(model: str, rounds: int, workloads: list[Workload], isa: str) -> None:
    startup = prepare(Settings.read({"model": model, "cpu_isa": isa}))
    plan = startup.plan
    assert isinstance(plan.footprint, CpuFootprint)
    ours = Firstlight(model, ["--no-enable-prefix-caching", "--cpu-isa", isa])
    peer = LlamaCpp(_gguf_for(model), plan.footprint.threads)
    before = measure_limits(plan.footprint)
    contest = Race(startup, ours, peer, rounds)
    contest.run(workloads)
    after = measure_limits(plan.footprint)
    limits = Limits(
        max(before.flops, after.flops), max(before.bytes_per_second, after.bytes_per_second)
    )

    print(f"\n{model}, {plan.footprint.dtype}, medians of {rounds} interleaved rounds")
    print(f"Firstlight: {ours.build}\nllama-cpp-python: {peer.build}")
    print(f"Machine: {limits.flops / 1e9:,.0f} GFLOP/s, {limits.bytes_per_second / 1e9:.1f} GB/s\n")
    print(f"{'':<24}{'Firstlight':>12}{'llama.cpp':>12}{'ratio':>7} (range)      of the limit")
    print(contest.row("launch", "launch to token, s", 2))
    for work in workloads:
        share = median(contest.results[work.name, ours]) / work.ceiling(plan, limits)
        print(f"{contest.row(work.name, f'{work.name}, tokens/s', 1)}  {share:.0%}")
    print(contest.row("memory", "peak memory, MiB", 0), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[work.name for work in WORKLOADS])
    parser.add_argument("--cpu-isa", default="auto")
    args = parser.parse_args()
    workloads = [work for work in WORKLOADS if not args.only or work.name in args.only]
    for model in args.models:
        race(model, args.rounds, workloads, args.cpu_isa)


if __name__ == "__main__":
    main()
