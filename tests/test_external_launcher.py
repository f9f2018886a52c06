"""external_launcher: engines inside the processes of a torchrun job."""

import json
import os
import sys

import pytest
import torch

from firstlight import LLM, SamplingParams, plan
from tests.support.matrix import rest
from tests.support.servers import succeeds, torchrun

SMALL = {"max_model_len": 64, "max_num_seqs": 2}
EXTERNAL = {"distributed_executor_backend": "external_launcher"}


@pytest.mark.parametrize(
    ("ranks", "has_group", "options"),
    [
        rest(8, True, {"tensor_parallel_size": 4}),
        rest(2, False, {"pipeline_parallel_size": 2}),
        (2, True, {"tensor_parallel_size": 2}),
        rest(2, True, {"tensor_parallel_size": 2, "backend": "cuda", "dtype": "float16"}),
    ],
    ids=str,
)
def test_each_engine_of_a_job_answers_as_one_with_its_own_ranks(
    tiny, tmp_path, ranks, has_group, options
):
    given = json.dumps(SMALL | options | {"has_group": has_group})
    command = [sys.executable, *torchrun(ranks), "-m", "tests.support.external_rank"]
    succeeds([*command, tiny, tmp_path, given], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    size, on_cpu = min(ranks, 4), "backend" not in options
    for engine in range(ranks // size):
        llm = LLM(tiny, seed=engine, **SMALL, **options if on_cpu else {})

        def tokens(llm=llm, prompts=([5, 6, engine], [9])):
            outputs = llm.generate(prompts, SamplingParams(top_k=3, max_tokens=2), use_tqdm=False)
            return [output.outputs[0].token_ids for output in outputs]

        first = tokens()
        llm.load_weights([("model.norm.weight", torch.full([96], -1.0 - engine))])
        expected = {"first": first, "trained": tokens(), "refusal": "ranks-differ"}
        expected |= {"shares memory": on_cpu and has_group} | ({"sum": ranks} if has_group else {})
        for rank in range(engine * size, (engine + 1) * size):
            seen = json.loads((tmp_path / f"{rank}.json").read_text())
            assert seen.pop("idle seconds") < 0.05 and seen == expected


def test_what_a_trainer_holds_is_not_charged_to_the_share(tiny, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    whole = plan(tiny).target
    llm = LLM(tiny, **SMALL, **EXTERNAL, gpu_memory_utilization=0.1)
    assert llm.plan.memory.budget_bytes == int(0.1 * (whole.total_bytes // 2))
    assert llm.plan.footprint.threads == max(1, whole.cores // 2)


def test_outside_a_job_it_says_how_to_start_one(tiny, refused):
    assert "torchrun" in refused(tiny, **SMALL, **EXTERNAL, tensor_parallel_size=2)["no-job"]
    assert plan(tiny, **EXTERNAL, tensor_parallel_size=2).ok
