"""Launches the kernels of residual streams and n-grams."""

from __future__ import annotations

import torch
from triton import cdiv

from firstlight.backends.cuda.batch import Batch
from firstlight.backends.cuda.cache import StateSlots
from firstlight.backends.cuda.kernels import streams
from firstlight.backends.cuda.triton_products import BLOCK
from firstlight.backends.cuda.triton_recurrent import TritonRecurrent
from firstlight.footprints.tiles import power_of_two
from firstlight.graph.stream_ops import EmbedNgrams

Tensor = torch.Tensor


class TritonStreams(TritonRecurrent):
    def mix_streams(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        rows, width = out.shape
        sizes = {"STREAMS": x.shape[1] // width, "BLOCK": BLOCK}
        self.launch(streams.mix, (rows, cdiv(width, BLOCK)), None, x, gates, out, width, **sizes)

    def feed_streams(self, x: Tensor, gates: Tensor, out: Tensor) -> None:
        rows, width = x.shape
        sizes = {"STREAMS": gates.shape[1], "BLOCK": BLOCK}
        self.launch(streams.feed, (rows, cdiv(width, BLOCK)), None, x, gates, out, width, **sizes)

    def match_streams(self, queries: Tensor, keys: Tensor, x: Tensor, out: Tensor) -> None:
        (rows, width), block = x.shape, power_of_two(x.shape[1])
        self.launch(
            streams.match,
            (rows, out.shape[1] // width),
            None,
            *(queries, keys, x, out, width),
            BLOCK=block,
            num_warps=min(16, max(1, block // 512)),
            maxnreg=128,
        )

    def ngram_rows(
        self, op: EmbedNgrams, constants: Tensor, batch: Batch, slots: StateSlots, out: Tensor
    ) -> None:
        self.launch(
            streams.hash_ngrams,
            (len(out),),
            None,
            *(batch.tokens, slots.history, constants, out),
            *(batch.first_rows, batch.starts, batch.states, len(batch.starts) - 1),
            *(slots.history.stride(0), op.eos, op.parts, op.part_rows, op.first, op.held),
            LONGEST=len(op.multipliers),
            HEADS=len(op.sizes),
            BLOCK=power_of_two(len(op.sizes)),
            num_warps=1,
        )
        self._keep(batch.tokens[:, None], slots.history, batch)
