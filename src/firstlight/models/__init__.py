"""Model families: each turns a config into a graph."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.errors import refusal, show
from firstlight.graph.ops import Graph, Inject
from firstlight.models import (
    deepseek,
    gemma,
    granite,
    llama,
    mistral,
    qwen,
    qwen_moe,
    qwen_next,
    qwen_vl,
    smollm,
    smolvlm,
)
from firstlight.models.decoder import Decoder

# By model_type: the one architecture of that type that generates text, and its builder.
FAMILIES: dict[str, tuple[str, Callable[[Config], Decoder]]] = {
    "llama": ("LlamaForCausalLM", llama.llama),
    "mistral": ("MistralForCausalLM", mistral.mistral),
    "qwen2": ("Qwen2ForCausalLM", qwen.qwen2),
    "qwen3": ("Qwen3ForCausalLM", qwen.qwen3),
    "granite": ("GraniteForCausalLM", granite.granite),
    "smollm3": ("SmolLM3ForCausalLM", smollm.smollm3),
    "mixtral": ("MixtralForCausalLM", mistral.mixtral),
    "qwen2_moe": ("Qwen2MoeForCausalLM", qwen_moe.qwen2_moe),
    "qwen3_moe": ("Qwen3MoeForCausalLM", qwen_moe.qwen3_moe),
    "qwen3_next": ("Qwen3NextForCausalLM", qwen_next.qwen3_next),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", qwen_next.qwen3_5_text),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", qwen_next.qwen3_5),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", qwen_next.qwen3_5_moe_text),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", qwen_next.qwen3_5_moe),
    "gemma3_text": ("Gemma3ForCausalLM", gemma.gemma3_text),
    "gemma3": ("Gemma3ForConditionalGeneration", gemma.gemma3),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", qwen_vl.qwen3_vl),
    "qwen3_vl_moe": ("Qwen3VLMoeForConditionalGeneration", qwen_vl.qwen3_vl_moe),
    "idefics3": ("Idefics3ForConditionalGeneration", smolvlm.smolvlm),
    "smolvlm": ("SmolVLMForConditionalGeneration", smolvlm.smolvlm),
    "granitemoe": ("GraniteMoeForCausalLM", granite.granite_moe),
    "deepseek_v2": ("DeepseekV2ForCausalLM", deepseek.deepseek_v2),
    "deepseek_v3": ("DeepseekV3ForCausalLM", deepseek.deepseek_v3),
}


def build_graph(config: Config, stored: Iterable[str] = ()) -> Graph:
    """`stored` names the checkpoint's tensors, where they are known."""
    model_type, named = config.text("model_type"), config.texts("architectures")
    if model_type not in FAMILIES or (named and FAMILIES[model_type][0] not in named):
        raise refusal(
            "unknown-architecture",
            "Firstlight does not run this kind of model",
            found=f"model_type {show(model_type)}, architectures {show(named)}",
            expected=", ".join(architecture for architecture, _ in FAMILIES.values()),
            fix="Choose a model of one of those families.",
        )
    tables = {name.rpartition(".")[0] for name in stored if ".layers." not in name}
    return FAMILIES[model_type][1](config).graph(tables)


def without_vision(graph: Graph) -> Graph:
    if not graph.vision:
        return graph
    roots = {
        ".".join(weight.parts[0].modules[0].split(".")[:2]) for weight in graph.vision.graph.weights
    }
    unused = [(re.escape(root) + r"\..*", "only the language model is wanted") for root in roots]
    layers = tuple(tuple(op for op in own if not isinstance(op, Inject)) for own in graph.layers)
    return replace(graph, layers=layers, vision=None, unused=(*graph.unused, *unused))
