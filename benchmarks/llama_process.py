"""llama.cpp, driven through its batch API. Reads a job from each line, and answers on a line.

Run as: python -m benchmarks.llama_process MODEL.gguf THREADS
"""

from __future__ import annotations

import json
import sys
import time
from typing import Any

import llama_cpp as llama
import numpy as np

_BATCH = 2048  # llama.cpp's default limit for one call
# Contexts that hold a long prefix, which later jobs use again.
_kept: dict[tuple[Any, ...], Any] = {}


def _context(model: Any, threads: int, job: dict[str, Any]) -> Any:
    """A context of just the job's size, which is llama.cpp's best case."""
    prompts = job["prompts"]
    params = llama.llama_context_default_params()
    params.n_seq_max = len(prompts)
    params.n_ctx = len(prompts) * (len(prompts[0]) + job["new_tokens"])
    params.n_ctx = max(params.n_ctx, job["cached"] and job["cached"] + 512)
    params.n_threads = params.n_threads_batch = threads
    params.flash_attn_type = int(job["flash_attention"])
    return llama.llama_init_from_model(model, params)


def _run(model: Any, threads: int, job: dict[str, Any]) -> dict[str, Any]:
    prompts: list[list[int]] = job["prompts"]
    cached = job["cached"]
    key = (job["flash_attention"], *prompts[0][:cached])
    context = _kept.get(key) or _context(model, threads, job)
    vocab = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(sum(map(len, prompts)), 0, 1)

    def step(inputs: list[list[int]], position: int) -> list[int]:
        row, last_rows = 0, []
        for sequence, tokens in enumerate(inputs):
            for offset, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, position + offset
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                batch.logits[row] = offset == len(tokens) - 1 or "logits_to" in job
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := llama.llama_decode(context, batch):
            raise SystemExit(f"llama_decode failed with status {status}")
        rows = (llama.llama_get_logits_ith(context, last) for last in last_rows)
        return [int(np.ctypeslib.as_array(logits, (vocab,)).argmax()) for logits in rows]

    if cached and key not in _kept:
        _kept[key] = context
        for at in range(0, cached, _BATCH):
            step([prompts[0][at : min(cached, at + _BATCH)]], at)
    llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, cached, -1)
    started = time.perf_counter()
    steps = [step([prompt[cached:] for prompt in prompts], cached)]
    first = time.perf_counter() - started
    for position in range(len(prompts[0]), len(prompts[0]) + job["new_tokens"] - 1):
        steps.append(step([[token] for token in steps[-1]], position))
    last = time.perf_counter() - started
    if "logits_to" in job:
        shape = (len(prompts[0]), vocab)
        np.save(job["logits_to"], np.ctypeslib.as_array(llama.llama_get_logits(context), shape))
    llama.llama_batch_free(batch)
    if not cached:
        llama.llama_free(context)
    return {"first": first, "last": last, "tokens": list(zip(*steps, strict=True))}


def main() -> None:
    llama.llama_backend_init()
    params = llama.llama_model_default_params()
    model = llama.llama_model_load_from_file(sys.argv[1].encode(), params)
    build = f"{llama.__version__}, {llama.llama_print_system_info().decode().strip(' |')}"
    bits = 8 * llama.llama_model_size(model) / llama.llama_model_n_params(model)
    for line in sys.stdin:
        answer = _run(model, int(sys.argv[2]), json.loads(line))
        print(json.dumps(answer | {"build": build, "bits": bits}), flush=True)


if __name__ == "__main__":
    main()
