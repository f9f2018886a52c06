"""Costs that must not grow faster than the work, as shares of the steps that they are part of."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

from benchmarks.full_size import QWEN2_5_7B, write_config, write_tokenizer
from benchmarks.op_profile import Recorder
from benchmarks.race import SMALL
from firstlight import LLM, LLMEngine, SamplingParams

_WAITING, _STEPS = 10_000, 50
# Qwen2.5-0.5B. No model with so large a vocabulary has much shorter steps.
_WIDE = QWEN2_5_7B | {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}


def scheduler_share(slots: int) -> float:
    engine = LLMEngine(SMALL, max_num_seqs=slots, speculation=False)
    params = SamplingParams(max_tokens=10, ignore_eos=True)
    for number in range(_WAITING + _STEPS * slots):
        engine.add_request(str(number), [number, 1], params)
    scheduler, spent = engine.core.scheduler, [0.0]

    def timed(name: str) -> None:
        method = getattr(scheduler, name)

        def call(*arguments: object) -> object:
            started = time.perf_counter()
            result = method(*arguments)
            spent[0] += time.perf_counter() - started
            return result

        setattr(scheduler, name, call)

    timed("schedule")
    timed("remove")
    started = time.perf_counter()
    for _ in range(_STEPS):
        engine.step()
    return spent[0] / (time.perf_counter() - started)


def top_p_share(llm: LLM, sequences: int) -> float:
    """Random weights give flat logits, which is the worst case: most tokens stay in the running."""
    params = SamplingParams(top_p=0.9, max_tokens=_STEPS, ignore_eos=True, n=sequences)
    recorder, started = Recorder(llm), time.perf_counter()
    llm.generate([[1]], params, use_tqdm=False)
    return recorder.sampling_seconds() / (time.perf_counter() - started)


def main() -> None:
    for slots in (1, 16):
        print(f"Scheduling, {_WAITING:,} waiting and {slots} running: {scheduler_share(slots):.2%}")
    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(write_config(Path(folder), _WIDE), 1000)
        for quantization in (None, "int4"):
            llm = LLM(folder, load_format="dummy", quantization=quantization, speculation=False)
            for sequences in (1, 16):
                share = top_p_share(llm, sequences)
                print(f"Top-p, {quantization or 'bfloat16'}, {sequences} running: {share:.2%}")


if __name__ == "__main__":
    main()
