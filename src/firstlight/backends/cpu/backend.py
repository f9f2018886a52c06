"""Lays a plan out in memory, and hands its graph to the extension."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from firstlight import _native
from firstlight.backends.cpu.adapters import CpuAdapters
from firstlight.backends.cpu.arena import Arena
from firstlight.backends.cpu.weights import CpuWeights
from firstlight.errors import refusal
from firstlight.footprints.cpu import CpuFootprint, row_bytes
from firstlight.formats.rows import Rows
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Drawn
from firstlight.graph.weights import Weight
from firstlight.planner import Plan
from firstlight.planner.assignment import RankPlan


class CpuBackend:
    def __init__(
        self,
        plan: Plan | RankPlan,
        footprint: CpuFootprint,
        exchange: _native.Exchange | None = None,
    ) -> None:
        graph, memory = plan.graph, plan.memory
        self._graph, self._footprint, self._exchange = graph, footprint, exchange
        self.arenas = {
            "weights": Arena("weights", memory.weights_bytes),
            "cache": Arena("cache", memory.cache_bytes),
            "activations": Arena("activations", sum(memory.activations.values())),
        }
        take = self.arenas["activations"].take
        self.buffers = {name: take(size) for name, size in memory.activations.items()}
        self._device = self._start_threads()

        self._weights = CpuWeights(self._device, footprint, self.arenas["weights"])
        for weight, kind in plan.binding.kinds.items():
            self._weights.allocate(weight, kind)
        self._slots = plan.adapter_slots
        self._adapters = self._slots and CpuAdapters(
            self._weights, self.arenas["weights"], graph, self._slots, plan.binding.dtype
        )

        # A block's layers lie together, so a cache that is little used touches few pages.
        blocks = self.arenas["cache"].bytes.reshape(memory.blocks, memory.block_bytes)
        ends = np.cumsum([footprint.block_bytes(cache) for cache in graph.caches], dtype=int)
        self._pages = dict(zip(graph.caches, np.split(blocks, ends, axis=1)[:-1], strict=True))

        self._program = _native.Program(
            self._device, memory.step_tokens, graph.vocab_size, memory.blocks, graph.hidden_size
        )
        for op in graph.ops:
            self._add(op)

    def load(self, weight: Weight, part: int, first: int, rows: Rows) -> int:
        return self._weights.load(weight, part, first, rows)

    def clear_adapter(self, slot: int) -> None:
        assert self._adapters
        self._adapters.clear(slot)

    def load_adapter(self, slot: int, weight: Weight, part: int, shrink: Rows, expand: Rows) -> int:
        assert self._adapters
        return self._adapters.load(slot, weight, part, shrink, expand)

    def allocated_bytes(self) -> int:
        """Counted from what was taken, not from the plan."""
        cache = sum(pages.size for pages in self._pages.values())
        return self.arenas["weights"].taken + self.arenas["activations"].taken + cache

    def residual(self, rows: int) -> NDArray[np.float32]:
        return self._rows(self._graph.residual)[:rows]

    def progress(self) -> int:
        return self._device.progress()

    def step(self, chunks: list[Chunk]) -> list[Drawn]:
        return list(map(Drawn._make, self._program.step(chunks)))

    def op_seconds(self) -> list[float]:
        """The time spent in each of the graph's ops so far."""
        return self._program.seconds()

    def _start_threads(self) -> _native.Device:
        threads = self._footprint.threads
        try:
            return _native.Device(self._footprint.isa, self.buffers["scratch"].reshape(threads, -1))
        except RuntimeError as error:
            raise refusal(
                "threads-refused",
                "The system refused to start the kernels' threads",
                found=str(error).lower(),
                expected=f"{threads} threads",
                fix="Raise the limit on processes, or lower --cpu-threads.",
            ) from None

    def _rows(self, buffer: ops.Buffer) -> NDArray[Any]:
        """Buffers of one name share their memory, which is planned for the widest."""
        memory, stride = self.buffers[buffer.name], row_bytes(buffer.width)
        padded = memory[: len(memory) // stride * stride].reshape(-1, stride).view(np.float32)
        return padded[:, : buffer.width]

    def _add(self, op: ops.Op) -> None:
        program, rows, vectors = self._program, self._rows, self._weights.vectors
        cache_dtype = _native.DType[self._footprint.cache_dtype]

        def matrix(weight: Weight) -> _native.Matrix:
            return self._weights.matrices[weight][0]

        match op:
            case ops.Embed():
                program.embed(matrix(op.table), op.first, op.scale, rows(op.out))
            case ops.Angles():
                program.angles(op.frequencies, op.axes, op.scale, rows(op.out))
            case ops.Norm():
                program.norm(rows(op.x), vectors[op.weight], op.eps, rows(op.out))
            case ops.Linear():
                finish = _native.Finish["gate" if op.weight.gated else "add" if op.add else "store"]
                bias = vectors.get(op.bias)
                product = (rows(op.x), matrix(op.weight), bias, op.scale, finish, rows(op.out))
                if self._slots and self._adapters:
                    shrunk, expanded = map(rows, self._slots.buffers_for(op.weight))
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
