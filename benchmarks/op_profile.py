"""Where a workload's time goes, op by op, each beside the least that the machine would allow."""

from __future__ import annotations

import argparse
import random
import time
from collections import defaultdict
from contextlib import closing

from benchmarks.contestants import Firstlight
from benchmarks.limits import Limits, attention_cost, measure_limits, step_costs
from benchmarks.race import SMALL, WORKLOADS
from firstlight import LLM, SamplingParams
from firstlight.backends.cpu.backend import CpuBackend
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Sampled
from firstlight.settings import flag_name
from firstlight.worker import Worker


def _label(op: ops.Op) -> str:
    if isinstance(op, ops.Linear):
        return "+".join(part.modules[0].rpartition(".")[2] for part in op.weight.parts)
    return type(op).__name__


class Recorder:
    """Stands between an engine and its backend. Prompt steps and later ones are kept apart."""

    def __init__(self, llm: LLM) -> None:
        worker = llm.llm_engine.core.runner
        assert isinstance(worker, Worker) and isinstance(worker.backend, CpuBackend)
        self._backend, self._plan = worker.backend, llm.plan
        self._steps: list[tuple[list[Chunk], list[float]]] = []
        self._start = self._backend.op_seconds()
        worker.step = self._step  # type: ignore[method-assign]

    def _step(self, chunks: list[Chunk]) -> list[Sampled]:
        sampled = self._backend.step(chunks)
        self._steps.append((chunks, self._backend.op_seconds()))
        return sampled

    def sampling_seconds(self) -> float:
        return self._backend.op_seconds()[-1] - self._start[-1]

    def report(self, wall: float, http: float, limits: Limits, float_limits: Limits) -> None:
        seconds, least = defaultdict[str, float](float), defaultdict[str, float](float)
        before = self._start
        for chunks, after in self._steps:
            rows, samples = (
                sum(len(c.token_ids) for c in chunks),
                sum(len(c.samples) for c in chunks),
            )
            costs = step_costs(self._plan, rows, samples)
            for (op, cost), start, end in zip(costs, before[:-1], after[:-1], strict=True):
                key = f"{'prompt' if rows > samples else 'output'} {_label(op)}"
                seconds[key] += end - start
                least[key] += limits.seconds(*cost)
                if isinstance(op, ops.Attention):
                    own = (attention_cost(self._plan, op, c.start, c.end) for c in chunks)
                    least[key] += sum(float_limits.seconds(*each) for each in own)
            before = after
        seconds["Sampling"] = self.sampling_seconds()
        seconds["Python"] = wall - sum(seconds.values())
        seconds["HTTP, on its own thread"] = http
        for key, spent in sorted(seconds.items(), key=lambda item: -item[1]):
            share = f"{least[key] / spent:>7.0%} of its limit" if least[key] else ""
            if spent > wall / 200 or not key.startswith(("prompt", "output")):
                print(f"  {key:<30}{spent * 1e3:>10.1f} ms{spent / wall:>7.1%}{share}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--only", nargs="+", choices=[work.name for work in WORKLOADS])
    parser.add_argument("--cpu-isa", default="auto")
    parser.add_argument("--quantization")
    args = parser.parse_args()
    options = {"enable_prefix_caching": False, "speculation": False, "cpu_isa": args.cpu_isa}
    options |= {"quantization": args.quantization} if args.quantization else {}
    llm = LLM(args.model, **options)
    limits, float_limits = measure_limits(llm.plan), measure_limits(llm.plan, floats=True)
    print(f"Machine: {limits.flops / 1e9:,.0f} GOP/s, {limits.bytes_per_second / 1e9:.1f} GB/s")

    ids = range(llm.plan.graph.vocab_size)
    flags = [f"{flag_name(name)}={value}" for name, value in options.items()]
    with closing(Firstlight(args.model, flags)) as server:
        server.launch()
        for work in (work for work in WORKLOADS if not args.only or work.name in args.only):
            prompts = [random.Random(i).choices(ids, k=work.prompt) for i in range(work.clients)]
            idle = server.main_thread_seconds()
            server.generate(prompts, work.new_tokens)
            http = server.main_thread_seconds() - idle
            params = SamplingParams(temperature=0, max_tokens=work.new_tokens, ignore_eos=True)
            recorder, started = Recorder(llm), time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            wall = time.perf_counter() - started
            print(f"\n{work.name}: {wall:.3f} s")
            recorder.report(wall, http, limits, float_limits)


if __name__ == "__main__":
    main()
