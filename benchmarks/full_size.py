"""Checkpoints of real models' sizes, with whole headers and a hole where the weights would be."""

from __future__ import annotations

import itertools
import json
import math
import string
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from firstlight.checkpoint import read_json
from firstlight.graph.weights import Use
from firstlight.models import build_graph

Entry = tuple[str, str, tuple[int, ...]]

# The fields of the publishers' configs that decide a plan.
QWEN2_5_7B = {
    "model_type": "qwen2",
    "torch_dtype": "bfloat16",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
DEEPSEEK_V2 = {
    "model_type": "deepseek_v2",
    "torch_dtype": "bfloat16",
    "vocab_size": 102400,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 60,
    "first_k_dense_replace": 1,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 160,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "topk_method": "group_limited_greedy",
    "n_group": 8,
    "topk_group": 3,
    "max_position_embeddings": 163840,
}
DEEPSEEK_V2_AWQ = {
    **DEEPSEEK_V2,
    "torch_dtype": "float16",
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
QWEN3_VL_30B = {
    "model_type": "qwen3_vl_moe",
    "tie_word_embeddings": False,
    "text_config": {
        "dtype": "bfloat16",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 262144,
    },
    "vision_config": {
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "num_position_embeddings": 2304,
        "out_hidden_size": 2048,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "deepstack_visual_indexes": [8, 16, 24],
    },
}
QWEN3_30B: dict[str, Any] = {
    **QWEN3_VL_30B["text_config"],  # type: ignore[dict-item]
    "model_type": "qwen3_moe",
    "norm_topk_prob": True,
}
GEMMA_4_26B = {
    "model_type": "gemma4_text",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
NEMOTRON_3_NANO = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "max_position_embeddings": 262144,
    "mamba_num_heads": 64,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
GLM_5_2 = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "num_attention_heads": 64,
    "max_position_embeddings": 1048576,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
}
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "torch_dtype": "bfloat16",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "query_pre_attn_scalar": 168,
    "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    "sliding_window": 1024,
}
QWEN3_5_27B = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "rope_parameters": {"rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 262144,
}
_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "F8_E4M3": 1}
_SHARD_BYTES = 5 * 10**9


_TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
_TOWER |= {"num_attention_heads": 16}
GEMMA_3_27B_WITH_IMAGES = {
    "model_type": "gemma3",
    "text_config": GEMMA_3_27B,
    "vision_config": _TOWER | {"image_size": 896, "patch_size": 14},
}
GEMMA_4_26B_WITH_IMAGES: dict[str, Any] = {
    "model_type": "gemma4",
    "text_config": GEMMA_4_26B | {"use_bidirectional_attention": "vision"},
    "vision_config": _TOWER | {"num_key_value_heads": 16, "head_dim": 72, "standardize": True},
}
_QWEN_TOWER: Any = QWEN3_VL_30B["vision_config"]
QWEN3_5_27B_WITH_IMAGES = {
    "model_type": "qwen3_5",
    "text_config": QWEN3_5_27B,
    "vision_config": {**_QWEN_TOWER, "out_hidden_size": 5120},
}
QWEN3_8_FLASH_NEXT = QWEN3_5_27B | {
    "model_type": "qwen4_exp_text",
    "hidden_size": 2560,
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "moe_intermediate_size": 640,
    "shared_expert_intermediate_size": 640,
    "output_gate_type": "sigmoid",
    "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "split_ngram_parts": 128,
    "eos_token_id": 248044,
}
QWEN3_8_FLASH_NEXT_WITH_IMAGES = {
    "model_type": "qwen4_exp",
    "text_config": QWEN3_8_FLASH_NEXT,
    "vision_config": {**_QWEN_TOWER, "out_hidden_size": 2560},
}
QWEN2_5_VL_7B = QWEN2_5_7B | {
    "model_type": "qwen2_5_vl",
    "architectures": None,
    "vision_config": {"hidden_size": 1280},
}


def write_config(folder: Path, config: Mapping[str, Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def entries(folder: Path) -> Iterator[Entry]:
    """The folder's model in 16 bits, or in AWQ with groups of 128 if its config is quantised."""
    config = read_json(folder / "config.json")
    is_awq = "quantization_config" in config
    for weight in build_graph(config).weights:
        for part in weight.parts:
            module = part.modules[0]
            if is_awq and weight.is_matrix and weight.use is Use.LAYER:
                outputs, inputs = part.shape
                yield f"{module}.qweight", "I32", (inputs, outputs // 8)
                yield f"{module}.qzeros", "I32", (inputs // 128, outputs // 8)
                yield f"{module}.scales", "F16", (inputs // 128, outputs)
            else:
                yield f"{module}.{part.leaf}", "F16" if is_awq else "BF16", part.shape


def write_sparse_shards(folder: Path, tensors: Iterable[Entry]) -> None:
    shards: list[dict[str, Any]] = []
    ends: list[int] = []
    for name, dtype, shape in tensors:
        if not ends or ends[-1] > _SHARD_BYTES:
            shards.append({})
            ends.append(0)
        span = [ends[-1], ends[-1] + math.prod(shape) * _BYTES[dtype]]
        shards[-1][name], ends[-1] = {"dtype": dtype, "shape": shape, "data_offsets": span}, span[1]
    places: dict[str, str] = {}
    for number, (shard, end) in enumerate(zip(shards, ends, strict=True), 1):
        name, header = f"model-{number:05}-of-{len(shards):05}.safetensors", json.dumps(shard)
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header.encode())
            file.truncate(file.tell() + end)
        places |= dict.fromkeys(shard, name)
    index = json.dumps({"weight_map": places}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index)


def write_tokenizer(folder: Path, size: int) -> None:
    """A BPE with a merge for nearly every token, as a real one has."""
    letters = string.ascii_lowercase[:8]
    words = (map("".join, itertools.product(letters, repeat=n)) for n in itertools.count(1))
    tokens = list(itertools.islice(itertools.chain.from_iterable(words), size))
    model = {
        "type": "BPE",
        "vocab": {token: index for index, token in enumerate(tokens)},
        "merges": [[token[:-1], token[-1]] for token in tokens[len(letters) :]],
    }
    (folder / "tokenizer.json").write_text(json.dumps({"model": model}, indent=2))
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
