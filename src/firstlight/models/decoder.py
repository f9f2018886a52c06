"""A family's account of a model, and the graph that it makes: embeddings, layers and a head."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from firstlight.checkpoint import Config
from firstlight.graph.groups import with_cache_groups
from firstlight.graph.ops import (
    Buffer,
    Embed,
    Graph,
    Inject,
    KeepSampled,
    Logits,
    Op,
    VisionEncoder,
)
from firstlight.graph.weights import VOCAB, Split, Use, Weight
from firstlight.models.layer import Layer, Stream
from firstlight.models.parts import Module, matrix
from firstlight.models.rope import read_positions

_NEVER_USED = (
    (r".*\.rotary_emb\.\w+", "rope frequencies come from the config"),
    (r".*\.(_extra_state|position_ids|masked_bias)", "they are not weights"),
)
# Reasons for `Decoder.unused`.
DRAFTING, TEXT_ONLY = "they only draft further tokens", "this family is served without images"


@dataclass(frozen=True)
class Decoder:
    config: Config
    layers: Sequence[Layer]
    norm_offset: float = 0.0  # norms multiply by this plus their weights
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    # The names of the module that holds the embeddings and the layers, and of the head.
    root: tuple[str, ...] = ("model",)
    head: tuple[str, ...] = ("lm_head",)
    vision: VisionEncoder | None = None
    # Patterns for stored tensors that are not loaded, each with the reason.
    unused: tuple[tuple[str, str], ...] = ()

    def graph(self, stored: Container[str]) -> Graph:
        config, root = self.config, Module(self.root)
        hidden, eps = config.count("hidden_size"), config.number("rms_norm_eps", 1e-6)
        residual, normed = Buffer("residual", hidden, precise=True), Buffer("normed", hidden)
        stream = Stream(residual, normed, residual, eps, self.norm_offset, self.residual_scale)
        layers = tuple(self._layer(stream, index) for index in range(len(self.layers)))
        embedding, head, notes = self._tables(stored, hidden)
        notes += dict.fromkeys(note for rope in stream.ropes for note in rope.notes)
        positions = [rope.max_positions for rope in stream.ropes] or [read_positions(config)]
        graph = Graph(
            opening=(Embed(embedding, residual, self.embedding_scale), *stream.ropes.values()),
            layers=layers,
            closing=(stream.norm(root / "norm"), Logits(normed, head, self.logit_scale)),
            vocab_size=head.shape[0],
            residual=residual,
            max_positions=min(positions),
            vision=self.vision,
            unused=_NEVER_USED + self.unused,
            notes=tuple(notes),
        )
        return with_cache_groups(graph)

    def _tables(self, stored: Container[str], hidden: int) -> tuple[Weight, Weight, list[str]]:
        """The embeddings, the head, and any note on them."""

        def table(use: Use, names: tuple[str, ...]) -> Weight:
            vocab = self.config.count("vocab_size")
            return Weight((matrix(Module(names), vocab, hidden, Split(VOCAB, 0, 1)),), use=use)

        names = Module(self.root) / "embed_tokens"
        apart = table(Use.TABLE, names), table(Use.HEAD, self.head)
        if not self.config.switch("tie_word_embeddings"):
            return *apart, []
        if all(any(name in stored for name in own) for own in (names, self.head)):
            # Headers cannot show that the two are equal, and fine-tunes do untie them.
            return *apart, ["The config ties the embeddings, but the stored lm_head is used."]
        both = table(Use.TABLE, names + self.head)
        return both, both, []

    def _layer(self, stream: Stream, index: int) -> tuple[Op, ...]:
        mixer, mlp = self.layers[index].halves(stream, Module(self.root) / f"layers.{index}")
        is_last, residual = index == len(self.layers) - 1, stream.residual
        if self.vision and index + 1 < len(self.vision.features):
            inject = Inject(residual, (index + 1) * stream.hidden)
            return (*mixer, *mlp, inject, *[KeepSampled((residual,))] * is_last)
        if is_last:
            # Once the last keys are cached, a row matters only if a token is sampled from it.
            output = next(n for n, op in enumerate(mixer) if op.is_partial)
            mixer.insert(output, KeepSampled((residual, *mixer[output].inputs)))
        return (*mixer, *mlp)


def language_config(config: Config, tied_by_default: bool = False) -> Config:
    """Of a multimodal model, which may tie its embeddings at either level."""
    text, key = config.section("text_config"), "tie_word_embeddings"
    said = [own.switch(key) for own in (config, text) if key in own]
    return text.with_values(tie_word_embeddings=any(said) if said else tied_by_default)
