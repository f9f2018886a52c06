"""transformers in float32 is the truth, and its own bfloat16 run sets the tolerance."""

import functools

import numpy as np
import torch
import transformers

# Errors scale with a type's rounding step: float16 has 3 more bits than bfloat16, and float32 has
# 16, of which we give up 4 to the different order of long sums.
_SHARE_OF_BFLOAT16_ERROR = {"bfloat16": 1.0, "float16": 2.0**-3, "float32": 2.0**-12}


@functools.lru_cache(maxsize=2)
def _model(folder, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@functools.lru_cache(maxsize=8)
def true_logprobs(folder, tokens, dtype=torch.float32):
    with torch.no_grad():
        logits = _model(folder, dtype)(torch.tensor([tokens[:-1]])).logits[0]
    return logits.double().log_softmax(-1).numpy()


def is_mixture(folder):
    return any("experts" in name for name, _ in _model(folder, torch.float32).named_parameters())


def error_ratios(folder, tokens, logprobs, prompt_length, dtype="bfloat16"):
    """Our error over what is allowed, in prefill and in decode.

    In any engine, a 16-bit rounding can tip a near tie between experts. That position's error then
    dwarfs the rest, and leaks into those after it. So a mixture in 16 bits is judged by its median
    position, against bfloat16. Its float32 run is judged as strictly as any other model's.
    """
    may_tip = dtype != "float32" and is_mixture(folder)
    typical, share = (np.median, 1.0) if may_tip else (np.mean, _SHARE_OF_BFLOAT16_ERROR[dtype])
    truth = true_logprobs(folder, tuple(tokens))
    rounded = true_logprobs(folder, tuple(tokens), torch.bfloat16)

    def ratio(rows):
        ours, theirs = (
            np.sqrt(typical(np.mean((x[rows] - truth[rows]) ** 2, axis=1)))
            for x in (logprobs, rounded)
        )
        return float(ours / (theirs * share))

    return ratio(slice(prompt_length)), ratio(slice(prompt_length, None))
