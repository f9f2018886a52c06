"""Tiny random checkpoints, written by transformers."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB = 320
EOS = 1
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)
_CORPUS = ["the quick brown fox jumps over the lazy dog and then naps in the warm sun"] * 2
_BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": EOS,
    "pad_token_id": None,
}


def _rope(kind, **fields):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10_000.0, **fields}}


_SHORT = {"original_max_position_embeddings": 128}
_LLAMA3 = _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **_SHORT)
_SLIDING = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1}
_GRANITE = {
    "embedding_multiplier": 6.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_QWEN_MOE = {"moe_intermediate_size": 40, "num_experts_per_tok": 4}
_GROUPS = {"n_group": 8, "topk_group": 3}
_DEEPSEEK = {
    **_rope("yarn", factor=8.0, mscale=0.707, mscale_all_dim=0.707, **_SHORT),
    "num_key_value_heads": 6,
    "q_lora_rank": 40,
    "kv_lora_rank": 44,
    "qk_nope_head_dim": 20,
    "qk_rope_head_dim": 8,
    "v_head_dim": 12,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 24,
    "num_experts_per_tok": 6,
}
_GEMMA = {
    "num_hidden_layers": 3,
    "sliding_window_pattern": 3,
    "sliding_window": 40,
    "head_dim": 24,
    "query_pre_attn_scalar": 32,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_HYBRID = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 16,
}
_HYBRID_MOE = {**_HYBRID, **_QWEN_MOE, "num_experts": 8, "shared_expert_intermediate_size": 48}
_QWEN4 = {
    **_HYBRID,
    "partial_rotary_factor": 0.25,
    "hc_lowrank": 20,
    "output_gate_type": "sigmoid",
    "indexer_n_heads": 20,  # with few, many scores are 0, and transformers breaks ties anyhow
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 36,
    "indexer_compress_ratio": 4,
}
# Its table is stored as two long parts and a shorter one.
_NGRAMS = {"ple_layer_ids": [3], "heads_per_ngram": 2, "ngram_vocab_size_base": 100}
_NGRAMS |= {"ple_embed_dim": 160, "split_ngram_parts": 3}
_SLIDES, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "layer_types": [_SLIDES, _FULL],
    "sliding_window": 40,
    "head_dim": 16,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
}
_INDEXED = {"index_n_heads": 20, "index_head_dim": 24, "index_topk": 37}
_KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GPT_OSS = {"head_dim": 16, "sliding_window": 40, "num_local_experts": 8, "swiglu_limit": 1.0}
_GPT_OSS["intermediate_size"] = 96  # square, as the real ones are
_NEMOTRON = {
    **_QWEN_MOE,
    "head_dim": 24,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "n_groups": 3,
    "ssm_state_size": 24,
    "moe_shared_expert_intermediate_size": 56,
}
_LONG, _SHORT_FACTORS = [1.0, 1.5, 2.0, 4.0, 6.0, 8.0], [1.0, 1.0, 1.1, 1.2, 1.3, 1.5]


def _longrope(long, short):
    factors = {"long_factor": long, "short_factor": short}
    return _rope("longrope", partial_rotary_factor=0.75, **factors, **_SHORT)


def _growing(beta):
    sizes = {"factor": 32.0, "original_max_position_embeddings": 32}
    return _rope("yarn", mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=beta, **sizes)


# name: (model_type, config, a change to config.json that makes it a slightly different model)
VARIANTS = {
    "llama2": ("llama", {"num_key_value_heads": 6}, {"rms_norm_eps": 1e-2}),
    "llama3": ("llama", {**_LLAMA3, "tie_word_embeddings": True}, _rope("default")),
    "llama-linear-biased": (
        "llama",
        {**_rope("linear", factor=4.0), "attention_bias": True, "mlp_bias": True},
        _rope("linear", factor=3.9),
    ),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 24}, {"sliding_window": 41}),
    "qwen2": ("qwen2", _SLIDING, {"use_sliding_window": False}),
    "qwen2.5-yarn": (
        "qwen2",
        _rope("yarn", factor=8.0, **_SHORT),
        _rope("yarn", factor=8.0, attention_factor=1.0, **_SHORT),
    ),
    "qwen3": ("qwen3", {"head_dim": 128}, _rope("default", rope_theta=11_000.0)),
    "granite": ("granite", _GRANITE, {"residual_multiplier": 0.55}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}, {"no_rope_layers": [1, 1, 1, 1]}),
    "smollm3-windowed-biased": (
        "smollm3",
        {
            "no_rope_layers": [0, 1],
            "use_sliding_window": True,
            "sliding_window": 40,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": False,
        },
        {"sliding_window": 41},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 8}, {"num_experts_per_tok": 1}),
    "qwen2-moe": (
        "qwen2_moe",
        {
            **_QWEN_MOE,
            "num_experts": 12,
            "shared_expert_intermediate_size": 72,
            "mlp_only_layers": [0],
        },
        {"norm_topk_prob": True},
    ),
    "qwen3-moe": (
        "qwen3_moe",
        {**_QWEN_MOE, "num_experts": 16, "norm_topk_prob": True},
        {"norm_topk_prob": False},
    ),
    "granite-moe": ("granitemoe", {**_GRANITE, "intermediate_size": 48}, {"logits_scaling": 1.5}),
    "deepseek-v2-lite": (
        "deepseek_v2",
        {**_DEEPSEEK, "q_lora_rank": None, "n_routed_experts": 8},
        _rope("yarn", factor=8.0, **_SHORT),
    ),
    "deepseek-v2": (
        "deepseek_v2",
        {
            **_DEEPSEEK,
            **_GROUPS,
            "n_routed_experts": 160,
            "topk_method": "group_limited_greedy",
            "routed_scaling_factor": 16.0,
        },
        {"topk_method": "greedy"},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {**_DEEPSEEK, **_GROUPS, "n_routed_experts": 384, "routed_scaling_factor": 1.0},
        {"rope_interleave": False},
    ),
    "gemma3": ("gemma3_text", _GEMMA, {"sliding_window": 41}),
    "qwen3.5": ("qwen3_5_text", _HYBRID, _rope("default", partial_rotary_factor=0.5)),
    "qwen3.5-moe": (
        "qwen3_5_moe_text",
        {**_HYBRID_MOE, "linear_num_value_heads": 3, "linear_value_head_dim": 32},
        {"num_experts_per_tok": 2},
    ),
    "qwen3-next": (
        "qwen3_next",
        {**_HYBRID_MOE, "mlp_only_layers": [0]},
        {"norm_topk_prob": False},
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | _KEYS_AS_VALUES, {"final_logit_softcapping": 5.0}),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4
        | {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 40,
        },
        {"top_k_experts": 2},
    ),
    "gemma4-shared": (
        "gemma4_text",
        {
            **_GEMMA4,
            "num_hidden_layers": 5,
            "layer_types": [_SLIDES, _SLIDES, _FULL, _SLIDES, _FULL],
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 24,
            "vocab_size_per_layer_input": VOCAB,
        },
        {"sliding_window": 41},
    ),
    "gpt-oss": (
        "gpt_oss",
        {**_GPT_OSS, **_rope("yarn", factor=8.0, truncate=False, **_SHORT)},
        {"swiglu_limit": 1.2},
    ),
    "glm4-moe": (
        "glm4_moe",
        {
            **_QWEN_MOE,
            "n_routed_experts": 12,
            "head_dim": 24,
            "attention_bias": True,
            "use_qk_norm": True,
        },
        _rope("default", partial_rotary_factor=1.0),
    ),
    "glm4-moe-lite": (
        "glm4_moe_lite",
        {**_DEEPSEEK, **_rope("default"), "n_routed_experts": 12},
        {"routed_scaling_factor": 1.0},
    ),
    "deepseek-v3.2": (
        "deepseek_v32",
        {**_DEEPSEEK, **_INDEXED, "n_routed_experts": 16, "n_group": 2, "topk_group": 1},
        {"index_topk": 1024},
    ),
    "glm5": (
        "glm_moe_dsa",
        {
            **_DEEPSEEK,
            **_INDEXED,
            **_rope("default"),
            "n_routed_experts": 12,
            "num_hidden_layers": 3,
            "index_topk_pattern": "FFS",
        },
        {"indexer_rope_interleave": False},
    ),
    "minimax-m2": (
        "minimax_m2",
        {
            "head_dim": 24,
            "rotary_dim": 12,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "intermediate_size": 48,
        },
        _rope("default", rope_theta=5e6, partial_rotary_factor=1.0),
    ),
    "phi3": (
        "phi3",
        {**_SHORT, **_longrope(_LONG, _SHORT_FACTORS), "sliding_window": 200},
        _longrope(_SHORT_FACTORS, _SHORT_FACTORS),
    ),
    # Unless this is a power of 2, transformers' rounding of its frequencies outweighs our error.
    "ministral3": ("ministral3", {"head_dim": 32, **_growing(0.3)}, _growing(0.1)),
    "nemotron": (
        "nemotron_h",
        {**_NEMOTRON, "hybrid_override_pattern": "M-*ME"},
        {"routed_scaling_factor": 2.0},
    ),
    "nemotron-latent": (
        "nemotron_h",
        {
            **_NEMOTRON,
            "hybrid_override_pattern": "*EM",
            "moe_latent_size": 64,
            "use_bias": True,
            "mlp_bias": True,
        },
        {"norm_topk_prob": False},
    ),
    "granite4": (
        "granitemoehybrid",
        {
            **_GRANITE,
            "intermediate_size": 48,
            "shared_intermediate_size": 64,
            "layer_types": ["mamba", "attention"],
            "mamba_n_heads": 8,
            "mamba_d_state": 24,
        },
        {"position_embedding_type": "rope"},
    ),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 16, "conv_bias": True},
        _rope("default"),
    ),
    "lfm2-moe": (
        "lfm2_moe",
        {**_QWEN_MOE, "num_experts": 8, "num_dense_layers": 1, "layer_types": ["conv", _FULL]},
        {"norm_topk_prob": False},
    ),
    "qwen4-exp": ("qwen4_exp_text", _HYBRID_MOE | _QWEN4 | _NGRAMS, {"output_gate_type": "silu"}),
    "qwen4": (
        "qwen4_text",
        _QWEN4 | {"num_hidden_layers": 2, "hc_count": 3, "indexer_compress_ratio": 2},
        {"indexer_budget": 8},
    ),
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    return tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a mark for each space, and a token for each byte of an unknown character."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def randomize(model):
    """Weights keep activations near unit size. transformers' own are so small as to hide errors."""
    adds_one = model.config.model_type.startswith(("gemma3", "qwen3_5", "qwen3_next", "qwen4"))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(0, 0.2)
            elif parameter.ndim > 1:
                parameter.normal_(0, 1.3 * parameter.shape[-1] ** -0.5)
            elif name.endswith("A_log"):  # some heads remember for a hundred tokens
                parameter.uniform_(-5, 0)
            else:
                is_zero = name.endswith("bias") or (adds_one and "linear_attn" not in name)
                parameter.normal_(0 if is_zero else 1, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
                buffer.normal_(name.endswith("scalar") * 0.8, 0.1)
    return model


def write_checkpoint(
    folder, model_type="llama", dtype=torch.bfloat16, shard="1GB", fused=False, **config
):
    kind = transformers.AutoModelForCausalLM
    return _write(folder, kind, model_type, _BASE | config, dtype, shard, fused)


def write_multimodal(folder, model_type, text, vision, fused=False):
    vision = vision | {"hidden_size": 16, "intermediate_size": 16}
    config = {"text_config": _BASE | text, "vision_config": vision}
    kind = transformers.AutoModelForImageTextToText
    return _write(folder, kind, model_type, config, torch.bfloat16, "1GB", fused)


def _write(folder, kind, model_type, config, dtype, shard, fused):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(config)))
    randomize(kind.from_config(config)).to(torch.bfloat16).to(dtype).save_pretrained(
        folder, max_shard_size=shard, save_original_format=not fused
    )
    return add_tokenizer(folder)


def add_tokenizer(folder):
    byte_level_tokenizer().save(str(folder / "tokenizer.json"))
    eos = {"__type": "AddedToken", "content": "</s>"}
    tokens = {"bos_token": "<s>", "eos_token": eos, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    return folder


def copy_checkpoint(source, target, **config):
    shutil.copytree(source, target)
    edit_json(target / "config.json", **config)
    return target


def edit_json(path: Path, **changes):
    """A value of ... removes its key."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)
