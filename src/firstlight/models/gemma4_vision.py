"""Gemma 4's vision encoder: layers like its decoder's, whose products may be held within bounds."""

from __future__ import annotations

from dataclasses import replace

from firstlight.checkpoint import Config
from firstlight.graph.ops import Buffer, Clamp, Fold, Multiply, Norm, Op, VisionEncoder
from firstlight.graph.weights import HEADS, Part, Split, Use, Weight
from firstlight.models.encoder import CHANNELS, Encoder
from firstlight.models.gemma import NORMS, OUTPUT_NORMS
from firstlight.models.layer import layer_count
from firstlight.models.parts import Module, linear, matrix, vector

_ROOT = Module(("model.vision_tower",))
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
_DEFAULTS |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
_DEFAULTS |= {"patch_size": 16, "position_embedding_size": 10_240, "pooling_kernel_size": 3}


def _bounds(module: Module, side: str) -> Weight:
    return Weight(tuple(Part(module, f"{side}_{end}", (1,), stored=()) for end in ("min", "max")))


class _Encoder(Encoder):
    def products(
        self, modules: list[Module], x: Buffer, out: Buffer, split: Split, gated: bool = False
    ) -> list[Op]:
        """Their results lie side by side in `out`, unless the first gates the second."""
        width = out.width // (1 if gated else len(modules))
        parts = [matrix(module / "linear", width, x.width, split) for module in modules]
        activation = self.activation if gated else None
        if not self.config.switch("use_clipped_linears"):
            return [
                replace(linear(x, parts, out, gated=gated, use=Use.VISION), activation=activation)
            ]
        # Each has its own bounds on the input, so they cannot be one product.
        ops: list[Op] = []
        for index, (module, part) in enumerate(zip(modules, parts, strict=True)):
            held = x if len(parts) == 1 else replace(x, name="clamped")
            apart = Buffer("ups" if gated else "projected", width)
            own = out if len(parts) == 1 or (gated and not index) else apart
            after = Clamp(own, _bounds(module, "output"), own if gated else out)
            ops += [
                Clamp(x, _bounds(module, "input"), held),
                linear(held, [part], own, use=Use.VISION),
                replace(after, activation=None if index else activation, place=index * (not gated)),
            ]
        return ops + [Multiply(out, None, own)] * gated

    def layer(self, layer: Module) -> tuple[Op, ...]:
        residual, normed, dim = self.residual, self.normed, self.head_dim
        branch = replace(residual, name="branch")
        wide = Buffer("activated", self.config.count("intermediate_size"))
        *qkv, output = (layer / f"self_attn.{name}_proj" for name in "qkvo")
        *ups, down = (layer / f"mlp.{name}_proj" for name in ("gate", "up", "down"))
        attention = replace(
            self.attention(),
            scale=1.0,
            query_norm=vector(layer / "self_attn.q_norm", dim),
            key_norm=vector(layer / "self_attn.k_norm", dim),
            eps=self.eps,
            norms_values=True,
            halves_turn_apart=True,
        )
        return (
            self.norm(layer / NORMS[0], residual, normed),
            *self.products(qkv, normed, attention.qkv, Split(HEADS, 0, dim)),
            attention,
            *self.products([output], attention.out, branch, Split(HEADS, 1, dim)),
            replace(self.norm(layer / OUTPUT_NORMS[0], branch, residual), add=True),
            self.norm(layer / NORMS[1], residual, normed),
            *self.products(ups, normed, wide, Split("mlp", 0, 1), gated=True),
            *self.products([down], wide, branch, Split("mlp", 1, 1)),
            replace(self.norm(layer / OUTPUT_NORMS[1], branch, residual), add=True),
        )


def gemma4_vision(whole: Config, text: Config) -> VisionEncoder:
    config = whole.section("vision_config").over(_DEFAULTS)
    merge, eps = config.count("pooling_kernel_size", high=256), config.number("rms_norm_eps", 1e-6)
    encoder = _Encoder(config, "num_attention_heads", merge, eps, True, False, "hidden_activation")
    for key, own in (("num_key_value_heads", encoder.heads), ("head_dim", encoder.head_dim)):
        config.count(key, low=own, high=own)
    if not encoder.activation:
        raise config.refuse("hidden_activation", "a GELU")
    hidden, side = encoder.hidden, config.count("position_embedding_size")
    embedder, pixels = _ROOT / "patch_embedder", Buffer("pixels", CHANNELS * encoder.patch**2)
    table = Part(embedder, "position_embedding_table", (2 * side, hidden), stored=(2, side, hidden))
    opening = (
        encoder.linear(embedder / "input_proj", pixels, encoder.residual, bias=False),
        encoder.places(table, taps=2),
        encoder.rope(encoder.frequencies(100.0, encoder.head_dim // 4) * 2, axes=(2, 1)),
    )
    layers = [encoder.layer(_ROOT / f"encoder.layers.{n}") for n in range(layer_count(config))]

    pooled, normed = encoder.folded("pooled", hidden, True), encoder.folded("folded", hidden)
    features = encoder.folded("features", text.count("hidden_size"), precise=True)
    scales, means = (vector(_ROOT, hidden, f"std_{leaf}") for leaf in ("scale", "bias"))
    projection = Module(("model.embed_vision.embedding_projection",))
    pooler: tuple[Op, ...] = (
        Fold(encoder.residual, pooled, "sum", scale=hidden**0.5 / merge**2),
        *[Multiply(pooled, scales, less=means)] * config.switch("standardize"),
        Norm(pooled, None, eps, normed),
        encoder.linear(projection, normed, features, bias=False),
    )
    ids = {"image": 258_880, "boi": 255_999, "eoi": 258_882}
    placeholder, *marks = (whole.count(f"{name}_token_id", own, low=0) for name, own in ids.items())
    return encoder.vision(
        opening,
        [*layers, pooler],
        [features],
        "gemma4",
        placeholder,
        side=side,
        by_axis=True,
        marks=tuple(marks),
        stand_in=text.count("pad_token_id", 0, low=0, high=text.count("vocab_size") - 1),
    )
