"""Tiny checkpoints of the families that have processors of their own, and those processors."""

import copy
from types import SimpleNamespace

import torch
import transformers

from tests.support import vision
from tests.support.checkpoints import add_tokenizer, byte_level_tokenizer, randomize
from tests.support.vision import COLOURS, IMAGE, TEXT, VISION

_MARKS = ["<image>", "<start>", "<end>", "[IMG_BREAK]", "[IMG_END]"]
_SLIDES, _FULL = "sliding_attention", "full_attention"
_HYBRID = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_HYBRID["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
_HYBRID["rope_parameters"] |= {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_QWEN4 = {"hc_lowrank": 12, "indexer_n_heads": 20, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4, "ple_layer_ids": [1]}
_QWEN4 |= {"heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 2}
_QWEN4["eos_token_id"] = 1
_QWEN = VISION | {"depth": 2, "num_heads": 3, "out_hidden_size": 64}
_TOWER = VISION | {"num_hidden_layers": 2, "num_attention_heads": 3}
# The windows are shorter than an image, so that a token cannot see back to its image's start.
_GEMMA3 = {"layer_types": [_SLIDES, _FULL, _SLIDES], "sliding_window": 24}
_GEMMA4 = {"layer_types": [_SLIDES, _FULL, _SLIDES, _FULL], "num_hidden_layers": 4}
_GEMMA4 |= {"sliding_window": 40, "head_dim": 16, "global_head_dim": 32, "pad_token_id": 7}
_GEMMA4 |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 0}
_TOWER4 = _TOWER | {"num_key_value_heads": 3, "head_dim": 24, "position_embedding_size": 300}
_TOWER4 |= {"pooling_kernel_size": 2}
_IDS4 = {"image_token_id": IMAGE, "boi_token_id": IMAGE + 1, "eoi_token_id": IMAGE + 2}

# By name: the model_type, the language model's fields, the encoder's, and those of the whole.
FAMILIES = {
    "qwen3.5": ("qwen3_5", _HYBRID, _QWEN | {"num_position_embeddings": 25}, {}),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        _HYBRID | vision.EXPERTS | {"shared_expert_intermediate_size": 32},
        _QWEN | {"num_position_embeddings": 25},
        {},
    ),
    "qwen4-exp": (
        "qwen4_exp",
        _HYBRID | vision.EXPERTS | _QWEN4 | {"shared_expert_intermediate_size": 32},
        _QWEN | {"num_position_embeddings": 25},
        {},
    ),
    "gemma3": (
        "gemma3",
        _GEMMA3 | {"query_pre_attn_scalar": 32},
        _TOWER | {"image_size": 48, "vision_use_head": False},
        {"mm_tokens_per_image": 36, "boi_token_index": IMAGE + 1, "eoi_token_index": IMAGE + 2},
    ),
    "gemma4": (
        "gemma4",
        _GEMMA4 | {"use_bidirectional_attention": "vision"},
        _TOWER4 | {"standardize": True},
        _IDS4,
    ),
    "gemma4-e2b": (
        "gemma4",
        _GEMMA4 | {"hidden_size_per_layer_input": 24, "num_kv_shared_layers": 2},
        _TOWER4 | {"use_clipped_linears": True},
        _IDS4,
    ),
    "qwen2.5-vl": (
        "qwen2_5_vl",
        {"head_dim": 16, "rope_parameters": {"rope_theta": 100.0, "mrope_section": [2, 3, 3]}},
        _QWEN | {"depth": 3, "window_size": 24, "fullatt_block_indexes": [1]},
        {},
    ),
    "mistral3": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        _TOWER | {"model_type": "pixtral", "hidden_act": "silu", "image_size": 60},
        {"multimodal_projector_bias": True},
    ),
}


def _image_processor(name):
    if name == "gemma3":
        return transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, **COLOURS)
    if name == "mistral3":
        sizes = {"size": {"longest_edge": 60}, "patch_size": 4}
        return transformers.PixtralImageProcessorPil(**sizes, **COLOURS)
    if name.startswith("gemma4"):
        sizes = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        return transformers.Gemma4ImageProcessorPil(**sizes)
    size = {"shortest_edge": 256, "longest_edge": 64 * 64}
    return transformers.Qwen2VLImageProcessorPil(patch_size=4, size=size, **COLOURS)


def _tokenizer():
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(_MARKS)
    tokenizer.add_tokens(["\n" * count for count in range(2, 7)])  # as Gemma's has
    return tokenizer


def new_model(name, seed=0, tower=None):
    kind, text, usual, whole = copy.deepcopy(FAMILIES[name])
    tower = usual | (tower or {})
    torch.manual_seed(seed)
    key = "image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"
    config = transformers.AutoConfig.for_model(
        kind, text_config=TEXT | text, vision_config=tower, **whole | {key: IMAGE}
    )
    model = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    for own, tensor in model.state_dict().items():
        if tensor.ndim > 3:
            tensor /= 4
        elif "vi" in own and name.startswith(("gemma3", "qwen3", "qwen4")) and "norm" in own:
            tensor += own.endswith("weight")  # the encoder's norms do not add one
        elif "vision_tower" in own and own.endswith("q_norm.weight"):
            tensor /= 4  # nothing else scales its scores
        elif own.endswith(("_min", "_max")):
            tensor.uniform_(1, 2).mul_(-1 if own.endswith("_min") else 1)
        elif ".std_" in own:
            tensor.normal_(1, 0.3).mul_(5 if own.endswith("bias") else 1)
        tensor.copy_(tensor.bfloat16() if tensor.is_floating_point() else tensor)
    return model.eval()


def write(folder, name, model=None, **options):
    (model or new_model(name)).save_pretrained(folder, **options)
    _image_processor(name).save_pretrained(add_tokenizer(folder))
    _tokenizer().save(str(folder / "tokenizer.json"))
    return folder


def prompt_with(name, images):
    """As the family's template would write it."""
    mark = {"gemma3": "<start>", "qwen": "<start><image><end>"}
    mark = next((own for family, own in mark.items() if name.startswith(family)), "<image>")
    text = f"the fox\n{mark * len(images)}\n\nnaps in the sun"
    return {"prompt": text, "multi_modal_data": {"image": images}}


class _PixtralProcessor:
    """transformers' own cannot even be imported without torchvision."""

    def replace_image_token(self, given, number):
        height, width = (int(side) // 8 for side in given["image_sizes"][number])
        return "[IMG_BREAK]".join(["<image>" * width] * height) + "[IMG_END]"


def processed(name, prompt, **options):
    """The ids and pixels from transformers. Its whole processors need torchvision, for video."""
    images, processor = prompt["multi_modal_data"]["image"], _image_processor(name)
    own = SimpleNamespace(image_token="<image>", image_processor=processor)
    own.boi_token, own.eoi_token, mark = "<start>", "<end>", "<image>"
    if name == "gemma3":
        names = {"image_token": "<image>", "boi_token": "<start>", "eoi_token": "<end>"}
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=_tokenizer(), extra_special_tokens=names
        )
        kind, mark = transformers.Gemma3Processor, "<start>"
        own = kind(processor, tokenizer, image_seq_length=36)
    elif name == "mistral3":
        kind, options = _PixtralProcessor, {"patch_size": 8}
    else:
        kind = transformers.Gemma4Processor if "gemma" in name else transformers.Qwen2VLProcessor
    given = dict(processor(images, return_tensors="pt", **options))
    text, *rest = prompt["prompt"].split(mark)
    text += "".join(kind.replace_image_token(own, given, n) + after for n, after in enumerate(rest))
    unused = ("num_crops", "num_soft_tokens_per_image")
    return _tokenizer().encode(text).ids, {key: given[key] for key in given if key not in unused}


def true_logprobs(model, name, prompt, tokens, **options):
    expected, pixels = processed(name, prompt, **options)
    assert tokens[: len(expected)] == expected
    ids = torch.tensor([tokens[:-1]])
    if name != "mistral3":
        pixels["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (ids == IMAGE).int()
    with torch.no_grad():
        return model(input_ids=ids, **pixels).logits[0].double().log_softmax(-1).numpy()
