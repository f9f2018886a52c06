"""Hands a graph's ops to the extension, each with its buffers and weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstlight import _native
from firstlight.backends.cpu.adapters import CpuAdapters
from firstlight.backends.cpu.weights import CpuWeights
from firstlight.footprints.cpu import row_bytes
from firstlight.graph import ops
from firstlight.graph.cache import Cache
from firstlight.graph.weights import Weight


class Program:
    def __init__(
        self,
        graph: ops.Graph,
        device: _native.Device,
        weights: CpuWeights,
        buffers: Mapping[str, NDArray[Any]],
        pages: Mapping[Cache, NDArray[Any]],
        cache_dtype: str,
        exchange: _native.Exchange | None,
        adapters: CpuAdapters | None = None,
    ) -> None:
        self._graph, self._weights, self._buffers = graph, weights, buffers
        self._pages, self._cache_dtype = pages, cache_dtype
        self._exchange, self._adapters = exchange, adapters
        # A rank that has no heads has no pages, and reads no block.
        rows, blocks = len(self.rows(graph.residual)), min(map(len, pages.values()), default=2**30)
        self.native = _native.Program(device, rows, graph.vocab_size, blocks, graph.given_width)
        folds = 1
        for op in graph.ops:
            if (own := getattr(op, "x", graph.residual).folds) != folds:
                self.native.count_rows(folds := own)
            self._add(op)

    def rows(self, buffer: ops.Buffer) -> NDArray[Any]:
        """Buffers of one name share their memory, which is planned for the widest."""
        memory, stride = self._buffers[buffer.name], row_bytes(buffer.width)
        padded = memory[: len(memory) // stride * stride].reshape(-1, stride).view(np.float32)
        return padded[:, : buffer.width]

    def _add(self, op: ops.Op) -> None:
        program, rows, vectors = self.native, self.rows, self._weights.vectors
        cache_dtype = _native.DType[self._cache_dtype]

        def matrix(weight: Weight) -> _native.Matrix:
            return self._weights.matrices[weight][0]

        match op:
            case ops.Embed():
                program.embed(matrix(op.table), op.first, op.scale, rows(op.out))
            case ops.Angles():
                program.angles(op.frequencies, op.axes, op.scale, rows(op.out))
            case ops.Norm():
                bias = vectors.get(op.bias)
                program.norm(rows(op.x), vectors[op.weight], bias, op.eps, rows(op.out))
            case ops.Interpolate():
                program.interpolate(matrix(op.table), rows(op.taps), rows(op.out))
            case ops.Fold():
                program.fold(rows(op.x), rows(op.out))
            case ops.Inject():
                program.inject(op.first_column, rows(op.x))
            case ops.Linear():
                plain = "gate" if op.weight.gated else "add" if op.add else "store"
                finish = _native.Finish[op.activation or plain]
                bias = vectors.get(op.bias)
                product = (rows(op.x), matrix(op.weight), bias, op.scale, finish, rows(op.out))
                if self._adapters:
                    shrunk, expanded = map(rows, self._adapters.slots.buffers_for(op.weight))
                    program.adapted_matmul(
                        *product, *self._adapters.beside(op.weight), shrunk, expanded
                    )
                else:
                    program.matmul(*product)
            case ops.Attention():
                program.attention(
                    qkv=rows(op.qkv),
                    angles=rows(op.angles),
                    out=rows(op.out),
                    pages=self._pages[op.cache],
                    dtype=cache_dtype,
                    heads=op.heads,
                    kv_heads=op.cache.heads,
                    head_dim=op.cache.head_dim,
                    window=op.cache.window,
                    scale=op.scale,
                    query_norm=vectors.get(op.query_norm),
                    key_norm=vectors.get(op.key_norm),
                    eps=op.eps,
                    causal=op.cache.causal,
                )
            case ops.LatentAttention():
                maps = self._weights.matrices[op.maps]
                program.latent_attention(
                    queries=rows(op.queries),
                    latent=rows(op.latent),
                    angles=rows(op.angles),
                    absorbed=rows(op.absorbed),
                    out=rows(op.out),
                    pages=self._pages[op.cache],
                    dtype=cache_dtype,
                    key_maps=maps[: len(maps) // 2],
                    value_maps=maps[len(maps) // 2 :],
                    norm=vectors[op.norm],
                    eps=op.eps,
                    scale=op.scale,
                    interleaved=op.interleaved,
                )
            case ops.Route():
                bias = vectors.get(op.bias)
                program.route(rows(op.logits), rows(op.out), bias, **vars(op.routing))
            case ops.Experts():
                program.experts(
                    x=rows(op.x),
                    routes=rows(op.routes),
                    hidden=rows(op.hidden),
                    results=rows(op.results),
                    out=rows(op.out),
                    gate_up=list(map(matrix, op.gate_up)),
                    down=list(map(matrix, op.down)),
                    first=op.down.number,
                    among=op.among,
                )
            case ops.Sum():
                assert self._exchange
                program.sum(self._exchange, rows(op.x), rows(op.out), op.add)
            case ops.KeepDrawn():
                program.keep_drawn([rows(buffer) for buffer in op.buffers])
            case ops.Logits():
                logits = rows(ops.Buffer("logits", self._graph.vocab_size))
                program.logits(
                    rows(op.x), matrix(op.weight), op.scale, logits, self._exchange, op.ends
                )
