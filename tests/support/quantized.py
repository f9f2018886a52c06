"""The checkpoints that tools/make_quantized_fixtures.py had the real quantisers write."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models

from tests.support.checkpoints import copy_checkpoint

FOLDER = Path(__file__).parent.parent / "fixtures/quantized"
NAMES = sorted(path.name for path in FOLDER.iterdir())
TOKENS = [(7 * i + 3) % 64 for i in range(24)]
# Logits are near 1.4. Each passes through some hundreds of float32 roundings, or through five
# roundings of its inputs to 8 bits.
EXACT = 2.0**-24 * 512
ROUNDED = 2.0**-8 * 8


def producers_checkpoint(name, tmp_path):
    """A copy to run, and its logprobs by the producer's own dequantisation."""
    folder = copy_checkpoint(FOLDER / name, tmp_path / name)
    words = models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0")
    Tokenizer(words).save(str(folder / "tokenizer.json"))
    return folder, torch.from_numpy(np.load(folder / "expected.npy")).log_softmax(-1).numpy()


def typical_error(logprobs, expected):
    """At the median position, since a rounding can tip the choice of an expert at another."""
    return np.median(np.abs(logprobs - expected).mean(axis=1))
