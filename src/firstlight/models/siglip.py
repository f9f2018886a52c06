"""SigLIP: the vision encoder of SmolVLM and Gemma 3, which takes squares of one size."""

from __future__ import annotations

from collections.abc import Sequence

from firstlight.checkpoint import Config
from firstlight.graph.ops import Buffer, Op, Processor, VisionEncoder
from firstlight.models.encoder import Encoder
from firstlight.models.layer import layer_count
from firstlight.models.parts import Module, matrix

_QKV = [f"self_attn.{name}_proj" for name in "qkv"]
_NAMES = (("layer_norm1", "layer_norm2"), _QKV, "self_attn.out_proj", ("mlp.fc1", "mlp.fc2"))


def patches_along(config: Config) -> int:
    return config.count("image_size", high=4096) // config.count("patch_size")


class Siglip(Encoder):
    def __init__(self, config: Config, merge: int) -> None:
        super().__init__(
            config, "num_attention_heads", merge, config.number("layer_norm_eps", 1e-6)
        )

    def then(
        self,
        root: Module,
        connector: Sequence[Op],
        features: Buffer,
        processor: Processor,
        placeholder: int,
        marks: tuple[int, ...] = (),
    ) -> VisionEncoder:
        """The `connector` finds the encoder's output in `normed`."""
        side, count = patches_along(self.config), layer_count(self.config)
        opening = (
            self.convolution(root / "embeddings.patch_embedding"),
            self.places(matrix(root / "embeddings.position_embedding", side**2, self.hidden)),
            self.rope([0.0] * (self.head_dim // 2)),  # it turns nothing
        )
        layers = [self.block(root / f"encoder.layers.{n}", *_NAMES) for n in range(count)]
        layers.append((self.norm(root / "post_layernorm", self.residual, self.normed), *connector))
        return self.vision(
            opening, layers, [features], processor, placeholder, side=side, marks=marks
        )
