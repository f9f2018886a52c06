"""The checkpoints that tools/make_quantized_fixtures.py had the real quantisers write."""

from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models

from tests.support.checkpoints import (
    VARIANTS,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    write_checkpoint,
)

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


def awq_deepseek_of_160_experts(folder):
    """Random codes in AWQ's layout, which is what a split must cut rightly."""
    sizes = {"hidden_size": 64, "intermediate_size": 192, "moe_intermediate_size": 96}
    sizes |= {"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 16, "qk_nope_head_dim": 24}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8, "max_position_embeddings": 4096}
    write_checkpoint(folder, "deepseek_v2", torch.float16, **VARIANTS["deepseek-v2"][1] | sizes)

    def quantize(tensors):
        for name in [name for name in tensors if "proj" in name]:
            (outputs, inputs), module = tensors.pop(name).shape, name.removesuffix("weight")
            words = torch.randint(-(2**31), 2**31, (inputs + inputs // 32, outputs // 8)).int()
            tensors[f"{module}qweight"] = words[:inputs].clone()
            tensors[f"{module}qzeros"] = words[inputs:] & 0x11111111 | 0x66666666
            scales = (1 + torch.rand(inputs // 32, outputs)) * inputs**-0.5 / 8
            tensors[f"{module}scales"] = scales.half()

    edit_tensors(folder, quantize)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    edit_json(folder / "config.json", quantization_config=awq)
    return folder


def fused_fp8_experts(root, order):
    """Of width 384, in blocks of 128 and that order of axes; and a twin that has them widened."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": 384, "num_attention_heads": 4}
    sizes |= {"num_experts": 4, "num_experts_per_tok": 2}
    folder = write_checkpoint(root / "fp8", "qwen3_moe", torch.float32, fused=True, **sizes)
    twin, widened = copy_checkpoint(folder, root / "widened"), {}

    def quantize(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            weight = tensors[name].permute(order).contiguous()
            scales = (1 + torch.rand(4, weight.shape[1] // 128, weight.shape[2] // 128)) / 100
            wide = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
            tensors[name], tensors[f"{name}_scale_inv"] = (
                (weight / wide).to(torch.float8_e4m3fn),
                scales,
            )
            widened[name] = (tensors[name].float() * wide).permute(order).contiguous()

    edit_tensors(folder, quantize)
    edit_tensors(twin, lambda tensors: tensors.update(widened))
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config=fp8)
    return folder, twin
