"""The pre-norm decoder that the families share. A family says only how it differs."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from firstlight.checkpoint import Config
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import (
    Attention,
    Buffer,
    Embed,
    Graph,
    KeepDrawn,
    Linear,
    Logits,
    Norm,
    Op,
)
from firstlight.graph.weights import Part, Split, Weight
from firstlight.models.rope import MAX_POSITIONS, read_rope

MAX_LAYERS = 4096
MAX_HEAD_DIM = 4096


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", high=MAX_LAYERS)


def layer_windows(config: Config, first_sliding: int | None) -> list[int | None]:
    """Each layer's window. Without `layer_types`, layers slide from `first_sliding` onwards."""
    layers, kinds = layer_count(config), config.texts("layer_types")
    if not kinds:
        slides = first_sliding is not None and "sliding_window" in config
        sliding = [slides and layer >= (first_sliding or 0) for layer in range(layers)]
    elif len(kinds) == layers and set(kinds) <= {"full_attention", "sliding_attention"}:
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        raise config.refuse("layer_types", f"{layers} of full_attention or sliding_attention")
    return [config.count("sliding_window", high=MAX_POSITIONS) if s else None for s in sliding]


def matrix(module: str, outputs: int, inputs: int, split: Split) -> Part:
    return Part((module,), "weight", (outputs, inputs), split)


def vector(module: str, width: int) -> Weight:
    return Weight((Part((module,), "weight", (width,)),))


def linear(
    x: Buffer,
    parts: Sequence[Part],
    out: Buffer,
    *,
    bias: bool,
    gated: bool = False,
    add: bool = False,
) -> Linear:
    biases = tuple(
        Part(p.modules, "bias", p.shape[:1], p.split if p.split and p.split.axis == 0 else None)
        for p in parts
    )
    return Linear(x, Weight(tuple(parts), gated), Weight(biases, gated) if bias else None, out, add)


@dataclass
class Decoder:
    config: Config
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: Sequence[int | None] = ()

    def __post_init__(self) -> None:
        config = self.config
        self.hidden = config.count("hidden_size")
        self.heads = config.count("num_attention_heads")
        self.kv_heads = config.count("num_key_value_heads", self.heads)
        self.head_dim = config.count("head_dim", self.hidden // self.heads, high=MAX_HEAD_DIM)
        self.eps = config.number("rms_norm_eps", 1e-6)
        if self.heads % self.kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of the {self.heads} query heads")
        if self.head_dim % 2 or not 0 < self.head_dim <= MAX_HEAD_DIM:
            expected = f"an even number up to {MAX_HEAD_DIM}, not the {self.head_dim} in effect"
            raise config.refuse("head_dim", expected)
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.refuse("hidden_act", "silu", "Choose a model that uses it.")
        self.angles, self.max_positions = read_rope(config, self.head_dim)
        self.residual = Buffer("residual", self.hidden)
        self.normed = Buffer("normed", self.hidden)
        self.attended = Buffer("attended", self.heads * self.head_dim)

    def norm(self, module: str) -> Norm:
        return Norm(self.residual, vector(module, self.hidden), self.eps, self.normed)

    def attention(self, module: str, layer: int) -> list[Op]:
        """The last op is the output projection, and every op before it needs all rows."""
        queries, keys = self.attended.width, self.kv_heads * self.head_dim
        group = queries // self.kv_heads
        qkv = Buffer("qkv", queries + 2 * keys)
        inputs = [
            matrix(f"{module}.q_proj", queries, self.hidden, Split("kv_heads", 0, group)),
            matrix(f"{module}.k_proj", keys, self.hidden, Split("kv_heads", 0, self.head_dim)),
            matrix(f"{module}.v_proj", keys, self.hidden, Split("kv_heads", 0, self.head_dim)),
        ]
        output = matrix(f"{module}.o_proj", self.hidden, queries, Split("kv_heads", 1, group))
        window = self.windows[layer] if self.windows else None
        return [
            linear(self.normed, inputs, qkv, bias=self.qkv_bias),
            Attention(
                qkv,
                self.angles.out,
                self.heads,
                KVCache(self.kv_heads, self.head_dim, window),
                scale=self.head_dim**-0.5,
                query_norm=vector(f"{module}.q_norm", self.head_dim) if self.qk_norm else None,
                key_norm=vector(f"{module}.k_norm", self.head_dim) if self.qk_norm else None,
                eps=self.eps,
                out=self.attended,
            ),
            linear(self.attended, [output], self.residual, bias=self.output_bias, add=True),
        ]

    def mlp(self, module: str) -> list[Op]:
        width = self.config.count("intermediate_size")
        gated = Buffer("gated", width)
        inputs = [
            matrix(f"{module}.{name}", width, self.hidden, Split("mlp", 0, 1))
            for name in ("gate_proj", "up_proj")
        ]
        output = matrix(f"{module}.down_proj", self.hidden, width, Split("mlp", 1, 1))
        return [
            linear(self.normed, inputs, gated, bias=self.mlp_bias, gated=True),
            linear(gated, [output], self.residual, bias=self.mlp_bias, add=True),
        ]

    def graph(self, stored: Container[str]) -> Graph:
        vocab, layers = self.config.count("vocab_size"), layer_count(self.config)

        def table(*modules: str) -> Weight:
            return Weight((Part(modules, "weight", (vocab, self.hidden), Split("vocab", 0, 1)),))

        notes = []
        embedding, head = table("model.embed_tokens"), table("lm_head")
        if self.config.switch("tie_word_embeddings"):
            if "lm_head.weight" in stored and "model.embed_tokens.weight" in stored:
                # Headers cannot show that the two are equal, and fine-tunes do untie them.
                notes.append(
                    "The config ties the embeddings, but lm_head is stored, so it is used."
                )
            else:
                embedding = head = table("model.embed_tokens", "lm_head")

        ops: list[Op] = [Embed(embedding, self.residual), self.angles]
        for layer in range(layers):
            prefix = f"model.layers.{layer}"
            ops.append(self.norm(f"{prefix}.input_layernorm"))
            ops += self.attention(f"{prefix}.self_attn", layer)
            if layer == layers - 1:
                # Once the last keys are cached, a row matters only if a token is drawn from it.
                ops.insert(-1, KeepDrawn((self.residual, self.attended)))
            ops.append(self.norm(f"{prefix}.post_attention_layernorm"))
            ops += self.mlp(f"{prefix}.mlp")
        ops += [self.norm("model.norm"), Logits(self.normed, head)]
        unused = ((r".*\.rotary_emb\.inv_freq", "rope frequencies come from the config"),)
        return Graph(tuple(ops), vocab, self.hidden, self.max_positions, unused, tuple(notes))
