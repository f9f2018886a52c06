"""Where a step's time goes, op by op, beside the rate that each matrix product reached."""

from __future__ import annotations

import argparse
import random
import time
from collections import defaultdict

from benchmarks.limits import measure_limits, step_costs
from benchmarks.race import SMALL, WORKLOADS
from firstlight import LLM, SamplingParams
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Drawn
from firstlight.planner import Plan
from firstlight.worker import Worker


def _label(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return "+".join(part.modules[0].rpartition(".")[2] for part in op.weight.parts)
    return type(op).__name__


class Recorder:
    """Stands between the engine and its backend. Prompt steps and later ones are kept apart."""

    def __init__(self, backend: CpuBackend, plan: Plan) -> None:
        self._backend, self._plan = backend, plan
        self.steps: list[tuple[int, int, list[float]]] = []
        self._start = backend.op_seconds()

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        drawn = self._backend.step(chunks)
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        self.steps.append((rows, len(drawn), self._backend.op_seconds()))
        return drawn

    def report(self, wall: float) -> None:
        seconds, flops, read = (defaultdict[str, float](float) for _ in range(3))
        before = self._start
        for rows, draws, after in self.steps:
            phase = "prompt" if rows > draws else "output"
            costs = step_costs(self._plan, rows, draws)
            for (op, cost), start, end in zip(costs, before, after, strict=True):
                key = f"{phase} {_label(op)}"
                seconds[key] += end - start
                flops[key] += cost[0]
                read[key] += cost[1]
            before = after
        seconds["Python"] = wall - sum(seconds.values())
        for key, spent in sorted(seconds.items(), key=lambda item: -item[1]):
            line = f"  {key:<28}{spent * 1e3:>10.1f} ms{spent / wall:>7.1%}"
            if flops[key]:
                line += (
                    f"{flops[key] / spent / 1e9:>8.1f} GOP/s{read[key] / spent / 1e9:>7.1f} GB/s"
                )
            if spent > wall / 1000:
                print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--only", nargs="+", choices=[work.name for work in WORKLOADS])
    parser.add_argument("--cpu-isa", default="auto")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    llm = LLM(
        args.model,
        enable_prefix_caching=False,
        cpu_isa=args.cpu_isa,
        quantization=args.quantization,
    )
    worker = llm.llm_engine.core.runner
    assert isinstance(worker, Worker) and isinstance(worker.backend, CpuBackend)
    limits = measure_limits(llm.plan)
    print(f"Machine: {limits.flops / 1e9:,.0f} GOP/s, {limits.bytes_per_second / 1e9:.1f} GB/s")

    ids = range(llm.plan.graph.vocab_size)
    for work in (work for work in WORKLOADS if not args.only or work.name in args.only):
        prompts = [random.Random(i).choices(ids, k=work.prompt) for i in range(work.clients)]
        params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)
        recorder = Recorder(worker.backend, llm.plan)
        worker.step = recorder.step  # type: ignore[method-assign]
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        wall = time.perf_counter() - started
        print(f"\n{work.name}: {wall:.3f} s")
        recorder.report(wall)


if __name__ == "__main__":
    main()
