"""Where a step's time goes, op by op, beside the rate that each matrix product reached."""

from __future__ import annotations

import argparse
import math
import random
import time
from collections import Counter

from benchmarks.limits import measure_limits
from benchmarks.race import MODELS, WORKLOADS
from firstlight import LLM, SamplingParams
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.footprints import CpuFootprint
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Drawn
from firstlight.worker import Worker


def _label(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return "+".join(part.modules[0].rpartition(".")[2] for part in op.weight.parts)
    return type(op).__name__


class Recorder:
    """Stands between the engine and its backend. Prompt steps and later ones are kept apart."""

    def __init__(self, backend: CpuBackend, graph: ops.Graph, footprint: CpuFootprint) -> None:
        self._backend, self._graph, self._footprint = backend, graph, footprint
        self.steps: list[tuple[int, int, list[float]]] = []
        self._start = backend.op_seconds()

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        drawn = self._backend.step(chunks)
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        self.steps.append((rows, len(drawn), self._backend.op_seconds()))
        return drawn

    def report(self, wall: float) -> None:
        seconds: Counter[str] = Counter()
        flops: Counter[str] = Counter()
        read: Counter[str] = Counter()
        before = self._start
        for rows, draws, after in self.steps:
            phase = "prompt" if rows > draws else "output"
            for op, start, end in zip(self._graph.ops, before, after, strict=True):
                key = f"{phase} {_label(op)}"
                seconds[key] += end - start  # type: ignore[assignment]
                if isinstance(op, ops.KeepDrawn):
                    rows = draws
                elif isinstance(op, ops.Linear | ops.Logits):
                    flops[key] += 2 * rows * math.prod(op.weight.shape)
                    read[key] += self._footprint.weight_bytes(op.weight)
            before = after
        seconds["Python"] = wall - seconds.total()  # type: ignore[assignment]
        for key, spent in seconds.most_common():
            line = f"  {key:<28}{spent * 1e3:>10.1f} ms{spent / wall:>7.1%}"
            if key in flops:
                line += (
                    f"{flops[key] / spent / 1e9:>8.1f} GFLOP/s{read[key] / spent / 1e9:>7.1f} GB/s"
                )
            if spent > wall / 1000:
                print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODELS[0])
    parser.add_argument("--only", nargs="+", choices=[work.name for work in WORKLOADS])
    parser.add_argument("--cpu-isa", default="auto")
    args = parser.parse_args()
    llm = LLM(args.model, enable_prefix_caching=False, cpu_isa=args.cpu_isa)
    worker, graph, footprint = llm.llm_engine.runner, llm.plan.graph, llm.plan.footprint
    assert isinstance(worker, Worker) and isinstance(worker.backend, CpuBackend)
    assert isinstance(footprint, CpuFootprint)
    limits = measure_limits(footprint)
    print(f"Machine: {limits.flops / 1e9:,.0f} GFLOP/s, {limits.bytes_per_second / 1e9:.1f} GB/s")

    ids = range(graph.vocab_size)
    for work in (work for work in WORKLOADS if not args.only or work.name in args.only):
        prompts = [random.Random(i).choices(ids, k=work.prompt) for i in range(work.clients)]
        params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)
        llm.llm_engine.runner = recorder = Recorder(worker.backend, graph, footprint)
        started = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        wall = time.perf_counter() - started
        print(f"\n{work.name}: {wall:.3f} s")
        recorder.report(wall)


if __name__ == "__main__":
    main()
