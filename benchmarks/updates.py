"""The time to wake from level 2 and take every weight from a trainer."""

from __future__ import annotations

import argparse
import statistics
import time

import transformers

from firstlight import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    llm = LLM(args.model, max_model_len=512)
    for dtype in ("bfloat16", "float32"):
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        pairs, seconds = (
            [(name, own.detach().clone()) for name, own in model.named_parameters()],
            [],
        )
        for _ in range(args.rounds):
            llm.sleep(2)
            started = time.perf_counter()
            llm.wake_up(["weights"])
            for pair in pairs:
                llm.load_weights([pair])
            llm.wake_up(["kv_cache"])
            seconds.append(time.perf_counter() - started)
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}"
        print(f"From {dtype}: {statistics.median(seconds):.3f} s ({spread})")


if __name__ == "__main__":
    main()
