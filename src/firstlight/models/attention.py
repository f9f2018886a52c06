"""The mixer of most models: attention with grouped queries."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from firstlight.checkpoint import Config
from firstlight.graph.cache import KVCache
from firstlight.graph.ops import Attention, Buffer, Op
from firstlight.graph.weights import HEADS, Split
from firstlight.models.layer import Stream
from firstlight.models.parts import Module, linear, matrix, vector
from firstlight.models.rope import USUAL_ROPE, Rope, RopeStyle, read_rope

MAX_HEADS = 4096
MAX_HEAD_DIM = 4096


@dataclass(frozen=True)
class SelfAttention:
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    window: int | None = None
    scale: float | None = None  # of the scores, if not one over the root of `head_dim`
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    gated: bool = False  # q_proj also makes a gate for each head's output

    @classmethod
    def of(cls, config: Config, style: RopeStyle = USUAL_ROPE, **options: Any) -> SelfAttention:
        """With the config's heads and rope."""
        heads = config.count("num_attention_heads", high=MAX_HEADS)
        kv_heads = config.count("num_key_value_heads", heads)
        if heads % kv_heads:
            raise config.refuse("num_key_value_heads", f"a divisor of {heads}, the heads")
        size = config.count("head_dim", config.count("hidden_size") // heads, high=MAX_HEAD_DIM)
        if size % 2 or not 0 < size <= MAX_HEAD_DIM:
            expected = f"an even number up to {MAX_HEAD_DIM}, not the {size} in effect"
            raise config.refuse("head_dim", expected)
        return cls(heads, kv_heads, size, read_rope(config, size, style), **options)

    def ops(self, stream: Stream, layer: Module) -> list[Op]:
        module, hidden, size = layer / "self_attn", stream.hidden, self.head_dim
        query_size, keys = size * (1 + self.gated), self.kv_heads * size
        by_key = Split(HEADS, 0, size, shared_by=self.heads // self.kv_heads)
        inputs = [
            matrix(module / "q_proj", self.heads * query_size, hidden, Split(HEADS, 0, query_size)),
            matrix(module / "k_proj", keys, hidden, by_key),
            matrix(module / "v_proj", keys, hidden, by_key),
        ]
        qkv = Buffer("qkv", self.heads * query_size + 2 * keys)
        attended = Buffer("attended", self.heads * size)
        output = matrix(module / "o_proj", hidden, attended.width, Split(HEADS, 1, size))
        return [
            linear(stream.normed, inputs, qkv, bias=self.qkv_bias),
            Attention(
                qkv,
                stream.rotary(self.rope) if self.rope else None,
                self.heads,
                KVCache(self.kv_heads, size, self.window),
                scale=self.scale or size**-0.5,
                query_norm=vector(module / "q_norm", size) if self.qk_norm else None,
                key_norm=vector(module / "k_norm", size) if self.qk_norm else None,
                eps=stream.eps,
                out=attended,
                norm_offset=stream.norm_offset * self.qk_norm,
                gated=self.gated,
            ),
            stream.result(attended, output, self.output_bias),
        ]
