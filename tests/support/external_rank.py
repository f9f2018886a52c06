"""One rank of a torchrun job, as a trainer would run it. It writes what it saw to a file."""

import json
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from firstlight import LLM, FirstlightError, SamplingParams


def trainers_state():
    randomness = (
        torch.get_rng_state().tolist(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
    )
    groups = len(dist.distributed_c10d._world.pg_map)
    return randomness, groups, torch.get_num_threads(), os.sched_getaffinity(0), dict(os.environ)


def main(model, output, options):
    rank, options = int(os.environ["RANK"]), json.loads(options)
    if has_group := options.pop("has_group"):
        dist.init_process_group("gloo")
    size = options.get("tensor_parallel_size", 1) * options.get("pipeline_parallel_size", 1)
    before, engine, seen = trainers_state(), rank // size, {}
    llm = LLM(model, distributed_executor_backend="external_launcher", seed=engine, **options)

    def tokens(prompt):
        outputs = llm.generate([prompt, [9]], SamplingParams(top_k=3, max_tokens=2), use_tqdm=False)
        return [output.outputs[0].token_ids for output in outputs]

    seen["first"] = tokens([5, 6, engine])
    llm.sleep(2)
    llm.wake_up(["weights"])
    loader = llm.llm_engine.model_executor.driver_worker.model_runner.model
    loader.load_weights([("model.norm.weight", torch.full([96], -1.0 - engine))])
    llm.wake_up(["kv_cache"])
    seen["trained"] = tokens([5, 6, engine])
    try:
        tokens([rank])
    except FirstlightError as error:
        seen["refusal"] = error.problems[0].code
    assert trainers_state() == before

    time.sleep(0.1)
    started = time.process_time()
    time.sleep(0.5)
    seen["idle seconds"] = time.process_time() - started
    seen["shares memory"] = "memfd:firstlight" in Path("/proc/self/maps").read_text()
    if has_group:
        dist.all_reduce(total := torch.ones(1))
        seen["sum"] = int(total)
    Path(output, f"{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
