"""Writes a Llama checkpoint's own bits as a GGUF file, for llama.cpp to race on."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from firstlight.checkpoint import StoredTensor, read_headers, read_json
from firstlight.formats import DenseRows


def _whole(tensor: StoredTensor) -> DenseRows:
    [(first, values)] = tensor.windows(tensor.size)
    return DenseRows(first, values, tensor.dtype)


def _pair_up(rows: NDArray[Any], heads: int) -> NDArray[Any]:
    """llama.cpp rotates neighbouring dimensions, where checkpoints rotate the two halves."""
    return rows.reshape(heads, 2, -1, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def _add_tokenizer(writer: Any, folder: Path) -> None:
    """The race passes token ids, but a real launch has to load a vocabulary too."""
    stored = read_json(folder / "tokenizer.json").values
    vocab, added = stored["model"]["vocab"], {token["id"] for token in stored["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    kinds = gguf.TokenType
    writer.add_token_types(
        [kinds.CONTROL if i in added else kinds.NORMAL for i in range(len(vocab))]
    )
    merges = stored["model"]["merges"]
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])


def write_gguf(folder: Path, target: Path) -> None:
    config, tensors = read_json(folder / "config.json"), read_headers(folder)
    plain_llama = config.text("model_type") == "llama" and "rope_scaling" not in config
    if not plain_llama or any(tensor.dtype != "bfloat16" for tensor in tensors.values()):
        raise SystemExit(f"The race takes bfloat16 Llama models with plain rope, not {folder}.")
    layers, hidden = config.count("num_hidden_layers"), config.count("hidden_size")
    heads, kv_heads = config.count("num_attention_heads"), config.count("num_key_value_heads")

    unfinished = target.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config.count("max_position_embeddings"))
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config.count("intermediate_size"))
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config.number("rms_norm_eps"))
    writer.add_rope_freq_base(config.number("rope_theta"))
    writer.add_rope_dimension_count(hidden // heads)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    _add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for tensor in tensors.values():
        name, rows = names.get_name(tensor.name, try_suffixes=(".weight",)), _whole(tensor)
        assert name is not None, tensor.name
        if len(tensor.shape) == 1:
            writer.add_tensor(name, rows.as_float32())
            continue
        rotated = {"attn_q": heads, "attn_k": kv_heads}.get(name.split(".")[-2])
        values = _pair_up(rows.values, rotated) if rotated else rows.values
        writer.add_tensor(name, values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.rename(target)
