"""The time from an image to its answer's first token, beside transformers."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from firstlight import LLM, SamplingParams

_QUESTION = {"type": "text", "text": "What is in this image?"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--edges", type=int, nargs="+", default=[512, 2048])
    parser.add_argument("--their-dtype", default="float32", help="whichever is faster here")
    args = parser.parse_args()
    llm = LLM(args.model, max_model_len=2048, enable_prefix_caching=False)
    torch.set_num_threads(llm.plan.footprint.threads)
    processor = transformers.AutoProcessor.from_pretrained(args.model)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        args.model, dtype=args.their_dtype
    )

    def ours(messages: Any, size: dict[str, int]) -> tuple[int, int]:
        params = SamplingParams(temperature=0, max_tokens=1)
        [output] = llm.chat(messages, params, use_tqdm=False, mm_processor_kwargs={"size": size})
        return len(output.prompt_token_ids), output.outputs[0].token_ids[0]

    def theirs(messages: Any, size: dict[str, int]) -> tuple[int, int]:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        image = messages[0]["content"][0]["image"]
        given = processor(text=text, images=[image], size=size, return_tensors="pt")
        *prompt, token = model.generate(**given.to(model.dtype), max_new_tokens=1)[0].tolist()
        return len(prompt), token

    rng = np.random.default_rng(0)
    for edge in args.edges:
        seconds: dict[Callable[..., tuple[int, int]], list[float]] = {ours: [], theirs: []}
        for turn in range(args.rounds):
            # A new image each time, so that no cache can help.
            image = Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize((640, 480))
            messages = [{"role": "user", "content": [{"type": "image", "image": image}, _QUESTION]}]
            answers = []
            for engine in (ours, theirs)[:: -1 if turn % 2 else 1]:
                started = time.perf_counter()
                answers.append(engine(messages, {"longest_edge": edge}))
                seconds[engine].append(time.perf_counter() - started)
            if answers[0][0] != answers[1][0]:
                raise SystemExit(f"The two saw different prompts: {answers}")
        ratios = [b / a for a, b in zip(*seconds.values(), strict=True)]
        a, b = map(statistics.median, seconds.values())
        print(
            f"Longest edge {edge}, {answers[0][0]} tokens: {a:.2f} s, and transformers {b:.2f} s. "
            f"Ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})."
        )


if __name__ == "__main__":
    main()
