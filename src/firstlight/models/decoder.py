"""A family's account of a model, and the graph that it makes: embeddings, layers and a head."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace

from firstlight.checkpoint import Config
from firstlight.errors import FirstlightError, Problem
from firstlight.graph.groups import with_cache_groups
from firstlight.graph.ops import (
    Buffer,
    Embed,
    Graph,
    Inject,
    KeepSampled,
    Linear,
    Logits,
    Op,
    VisionEncoder,
)
from firstlight.graph.stream_ops import FeedStreams
from firstlight.graph.weights import VOCAB, Split, Use, Weight
from firstlight.models.layer import MAX_LAYERS, Layer, Stream
from firstlight.models.parts import Module, matrix
from firstlight.models.rope import read_positions
from firstlight.models.streams import GatedStreams

_NEVER_USED = (
    (r".*\.rotary_emb\.\w+", "rope frequencies come from the config"),
    (r".*\.(_extra_state|position_ids|masked_bias)", "they are not weights"),
)
# Reasons for `Decoder.unused`.
DRAFTING, TEXT_ONLY = "they only draft further tokens", "this model is served without images"


@dataclass(frozen=True)
class Decoder:
    config: Config
    layers: Sequence[Layer]
    norm_offset: float = 0.0  # norms multiply by this plus their weights
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float = 0.0
    # The names of the module that holds the embeddings and the layers, and of the head.
    root: tuple[str, ...] = ("model",)
    head: tuple[str, ...] = ("lm_head",)
    # Within the root, those of the embeddings and of the last norm.
    table: tuple[str, ...] = ("embed_tokens",)
    norm: str = "norm"
    # Given the op that embeds, makes what layers read besides the residual.
    prelude: Callable[[Stream, Module, Embed], list[Op]] | None = None
    streams: GatedStreams | None = None  # their last gates are then what `norm` names
    vision: VisionEncoder | None = None
    # Patterns for stored tensors that are not loaded, each with the reason.
    unused: tuple[tuple[str, str], ...] = ()
    notes: tuple[str, ...] = ()

    def graph(self, stored: Container[str]) -> Graph:
        config, root = self.config, Module(self.root)
        hidden, eps = config.count("hidden_size"), config.number("rms_norm_eps", 1e-6)
        count = self.streams.count if self.streams else 1
        residual = Buffer("residual", count * hidden, precise=True)
        normed, scale = Buffer("normed", hidden), self.residual_scale
        stream = Stream(residual, normed, residual, eps, self.norm_offset, scale, count=count)
        layers = tuple(self._layer(stream, index) for index in range(len(self.layers)))
        embedding, head, notes = self._tables(stored, hidden)
        notes += dict.fromkeys(note for rope in stream.ropes for note in rope.notes)
        positions = [rope.max_positions for rope in stream.ropes] or [read_positions(config)]
        embed, short_rope = Embed(embedding, residual, self.embedding_scale), None
        prelude = self.prelude(stream, root, embed) if self.prelude else []
        last: list[Op] = [stream.norm(root / self.norm)]
        if self.streams:
            embed = replace(embed, out=stream.branch)
            last = self.streams.mix(stream, root / self.norm)
            prelude.insert(0, FeedStreams(embed.out, None, residual))
        for rope, table in stream.ropes.items():
            short_rope = rope.short and (rope.short[0], replace(table, frequencies=rope.short[1]))
        logits = Logits(normed, head, self.logit_scale, cap=self.logit_cap)
        graph = Graph(
            opening=(embed, *prelude, *stream.ropes.values()),
            layers=layers,
            closing=(*last, logits),
            vocab_size=head.shape[0],
            residual=residual,
            max_positions=min(positions),
            vision=self.vision,
            unused=_NEVER_USED + self.unused,
            implied=tuple(stream.implied.items()),
            notes=(*notes, *self.notes),
            short_rope=short_rope,
        )
        return with_cache_groups(graph)

    def _tables(self, stored: Container[str], hidden: int) -> tuple[Weight, Weight, list[str]]:
        """The embeddings, the head, and any note on them."""

        def table(use: Use, names: tuple[str, ...]) -> Weight:
            vocab = self.config.count("vocab_size")
            return Weight((matrix(Module(names), vocab, hidden, Split(VOCAB, 0, 1)),), use=use)

        names = Module(self.root) / self.table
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
        every = [*mixer, *mlp]
        if is_last:
            # Once the last keys are cached, a row matters only if a token is sampled from it.
            at = max((n for n, op in enumerate(mixer) if isinstance(op, Linear)), default=0)
            live = {residual: None}
            for op in reversed(every[at:]):
                live = {own: None for own in live if own not in op.writes} | dict.fromkeys(op.reads)
            every.insert(at, KeepSampled(tuple({residual: None} | live)))
        return tuple(every)


def drafting_layers(config: Config, layers: int) -> tuple[str, str]:
    """For `Decoder.unused`: those that are stored after the last."""
    key = "num_mtp_layers" if "num_mtp_layers" in config else "num_nextn_predict_layers"
    extra = range(layers, layers + config.count(key, 0, low=0, high=MAX_LAYERS))
    return rf"model\.layers\.({'|'.join(map(str, extra))})\..*", DRAFTING


def within_wrapper(decoder: Decoder, encoders: str) -> Decoder:
    """The language half of a model laid out as LLaVA is. `encoders` is a pattern for the rest."""
    unused = [(rf"(language_model\.)?{pattern}", why) for pattern, why in decoder.unused]
    return replace(
        decoder,
        # As it is stored, and as transformers holds it.
        root=("language_model.model", "model.language_model"),
        head=("language_model.lm_head", "lm_head"),
        unused=(*unused, (rf"(model\.)?({encoders})\..*", TEXT_ONLY)),
    )


def with_images(
    config: Config, decoder: Decoder, encoder: Callable[[Config, Config], VisionEncoder]
) -> Decoder:
    """For a language model that is of use alone, and so is served even if its encoder cannot be.

    `encoder` is given the whole config, and the language model's.
    """
    if "vision_config" not in config:
        return decoder
    try:
        vision = replace(encoder(config, decoder.config), is_optional=True)
    except FirstlightError as error:
        return replace(decoder, notes=(without_images_note(error.problems[0]),))
    unused = tuple(own for own in decoder.unused if own[1] != TEXT_ONLY)
    return replace(decoder, vision=vision, unused=unused)


def without_images_note(problem: Problem) -> str:
    details = f"found {problem.found}; expected {problem.expected}"
    return f"It is served without images. {problem.what} ({details})."


def language_config(config: Config, tied_by_default: bool = False) -> Config:
    """Of a multimodal model, which may tie its embeddings at either level."""
    text, key = config.section("text_config"), "tie_word_embeddings"
    said = [own.switch(key) for own in (config, text) if key in own]
    return text.with_values(tie_word_embeddings=any(said) if said else tied_by_default)
