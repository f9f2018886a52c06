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
    Inject,
    KeepDrawn,
    Logits,
    Norm,
    Op,
    Tower,
)
from firstlight.graph.weights import Part, Split, Use, Weight
from firstlight.models.parts import linear, matrix, vector
from firstlight.models.rope import MAX_POSITIONS, read_rope, rope_notes

MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_DIM = 4096


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", high=MAX_LAYERS)


def layer_windows(config: Config, first_sliding: int) -> list[int | None]:
    """Each layer's window. Without `layer_types`, layers slide from `first_sliding` onwards."""
    layers, kinds = layer_count(config), config.texts("layer_types")
    if not kinds:
        sliding = ["sliding_window" in config and layer >= first_sliding for layer in range(layers)]
    elif len(kinds) == layers and set(kinds) <= {"full_attention", "sliding_attention"}:
        sliding = [kind == "sliding_attention" for kind in kinds]
    else:
        raise config.refuse("layer_types", f"{layers} of full_attention or sliding_attention")
    return [config.count("sliding_window", high=MAX_POSITIONS) if s else None for s in sliding]


@dataclass
class Decoder:
    config: Config
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    windows: Sequence[int | None] = ()
    embedding_scale: float = 1.0
    attention_scale: float | None = None
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    default_theta: float = 10_000.0
    root: str = "model"  # the module that holds the embeddings and the layers
    tower: Tower | None = None

    def __post_init__(self) -> None:
        config = self.config
        self.hidden = config.count("hidden_size")
        self.heads = config.count("num_attention_heads", high=MAX_HEADS)
        self.eps = config.number("rms_norm_eps", 1e-6)
        if config.text("hidden_act", "silu") not in ("silu", "swish"):
            raise config.refuse("hidden_act", "silu", "Choose a model that uses it.")
        rotated, value_dim = self.head_dims()
        three_axes = bool(self.tower and not self.tower.is_tiled)
        self.angles, self.max_positions = read_rope(config, rotated, self.default_theta, three_axes)
        self.residual = Buffer("residual", self.hidden, precise=True)
        self.normed = Buffer("normed", self.hidden)
        self.attended = Buffer("attended", self.heads * value_dim)

    def head_dims(self) -> tuple[int, int]:
        """How much of a head rope turns, and the size of a head's output."""
        size = self.config.count("head_dim", self.hidden // self.heads, high=MAX_HEAD_DIM)
        if size % 2 or not 0 < size <= MAX_HEAD_DIM:
            expected = f"an even number up to {MAX_HEAD_DIM}, not the {size} in effect"
            raise self.config.refuse("head_dim", expected)
        return size, size

    def norm(self, module: str) -> Norm:
        return Norm(self.residual, vector(module, self.hidden), self.eps, self.normed)

    def attention(self, module: str, layer: int) -> list[Op]:
        """The last op is the output projection, and every op before it needs all rows."""
        head_dim, _ = self.head_dims()
        kv_heads = self.config.count("num_key_value_heads", self.heads)
        if self.heads % kv_heads:
            raise self.config.refuse("num_key_value_heads", f"a divisor of {self.heads}, the heads")
        queries, keys = self.attended.width, kv_heads * head_dim
        by_key = Split("heads", 0, head_dim, shared_by=self.heads // kv_heads)
        qkv = Buffer("qkv", queries + 2 * keys)
        inputs = [
            matrix(f"{module}.q_proj", queries, self.hidden, Split("heads", 0, head_dim)),
            matrix(f"{module}.k_proj", keys, self.hidden, by_key),
            matrix(f"{module}.v_proj", keys, self.hidden, by_key),
        ]
        output = matrix(f"{module}.o_proj", self.hidden, queries, Split("heads", 1, head_dim))
        return [
            linear(self.normed, inputs, qkv, bias=self.qkv_bias),
            Attention(
                qkv,
                self.angles.out,
                self.heads,
                KVCache(kv_heads, head_dim, self.windows[layer] if self.windows else None),
                scale=self.attention_scale or head_dim**-0.5,
                query_norm=vector(f"{module}.q_norm", head_dim) if self.qk_norm else None,
                key_norm=vector(f"{module}.k_norm", head_dim) if self.qk_norm else None,
                eps=self.eps,
                out=self.attended,
            ),
            self.add_to_residual(self.attended, output, self.output_bias),
        ]

    def add_to_residual(self, x: Buffer, part: Part, bias: bool) -> Op:
        return linear(x, [part], self.residual, bias=bias, add=True, scale=self.residual_scale)

    def feed_forward(self, prefix: str, layer: int) -> list[Op]:
        return self.mlp(f"{prefix}.mlp", Buffer("gated", self.config.count("intermediate_size")))

    def mlp(self, module: str, gated: Buffer) -> list[Op]:
        width, units = gated.width, f"mlp of {gated.width}"
        inputs = [
            matrix(f"{module}.{name}", width, self.hidden, Split(units, 0, 1))
            for name in ("gate_proj", "up_proj")
        ]
        output = matrix(f"{module}.down_proj", self.hidden, width, Split(units, 1, 1))
        return [
            linear(self.normed, inputs, gated, bias=self.mlp_bias, gated=True),
            self.add_to_residual(gated, output, self.mlp_bias),
        ]

    def unused(self) -> list[tuple[str, str]]:
        return [
            (r".*\.rotary_emb\.\w+", "rope frequencies come from the config"),
            (r".*\.(_extra_state|position_ids|masked_bias)", "they are not weights"),
        ]

    def graph(self, stored: Container[str]) -> Graph:
        vocab, layers = self.config.count("vocab_size"), layer_count(self.config)

        def table(use: Use, *modules: str) -> Weight:
            part = Part(modules, "weight", (vocab, self.hidden), Split("vocab", 0, 1))
            return Weight((part,), use=use)

        notes, name = rope_notes(self.config), f"{self.root}.embed_tokens"
        embedding, head = table(Use.TABLE, name), table(Use.HEAD, "lm_head")
        if self.config.switch("tie_word_embeddings"):
            if "lm_head" in stored and name in stored:
                # Headers cannot show that the two are equal, and fine-tunes do untie them.
                notes.append("The config ties the embeddings, but the stored lm_head is used.")
            else:
                embedding = head = table(Use.TABLE, name, "lm_head")

        def layer(index: int) -> tuple[Op, ...]:
            prefix = f"{self.root}.layers.{index}"
            ops: list[Op] = [self.norm(f"{prefix}.input_layernorm")]
            ops += self.attention(f"{prefix}.self_attn", index)
            after: list[Op] = []
            if self.tower and index + 1 < len(self.tower.features):
                after.append(Inject(self.residual, (index + 1) * self.hidden))
            # Once the last keys are cached, a row matters only if a token is drawn from it.
            if index == layers - 1 and after:
                after.append(KeepDrawn((self.residual,)))
            elif index == layers - 1:
                ops.insert(-1, KeepDrawn((self.residual, self.attended)))
            ops.append(self.norm(f"{prefix}.post_attention_layernorm"))
            return (*ops, *self.feed_forward(prefix, index), *after)

        return Graph(
            opening=(Embed(embedding, self.residual, self.embedding_scale), self.angles),
            layers=tuple(map(layer, range(layers))),
            closing=(self.norm(f"{self.root}.norm"), Logits(self.normed, head, self.logit_scale)),
            vocab_size=vocab,
            residual=self.residual,
            max_positions=self.max_positions,
            tower=self.tower,
            unused=tuple(self.unused()),
            notes=tuple(notes),
        )
