"""Lays a plan out on the device, and starts steps without waiting for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch

from firstlight.backends import Backend
from firstlight.backends.cuda import sampler, warm_up
from firstlight.backends.cuda.batch import Batcher
from firstlight.backends.cuda.cache import pages, state_slots
from firstlight.backends.cuda.device import CudaDevice
from firstlight.backends.cuda.program import Pass, Program, failure
from firstlight.backends.cuda.torch_ops import TorchOps
from firstlight.backends.cuda.weights import CudaWeights, Stack
from firstlight.backends.patches import Patches
from firstlight.backends.storage import Releasable
from firstlight.footprints.cuda import LOGIT_ROWS, CudaFootprint
from firstlight.footprints.tiles import ATTENTION_BLOCKS
from firstlight.formats.rows import Floats, Rows
from firstlight.graph import ops
from firstlight.graph.batch import Chunk, Sample, Sampled, View
from firstlight.graph.cache import Cache, blocks_for
from firstlight.graph.kinds import FLOAT8, Dense
from firstlight.graph.weights import Declared, ExpertWeights, Weight

if TYPE_CHECKING:
    from firstlight.backends.cuda.triton_ops import TritonOps
    from firstlight.comm.group import Group
    from firstlight.planner import Plan
    from firstlight.planner.assignment import RankPlan


def _padded(rows: int) -> int:
    """Decode steps come in a few sizes, so that few graphs are captured."""
    return 1 << (rows - 1).bit_length() if rows <= 16 else -(-rows // 16) * 16


def _table(memory: torch.Tensor, dtype: torch.dtype, rows: int) -> torch.Tensor:
    return memory.view(dtype).view(rows, len(memory) // dtype.itemsize // max(rows, 1))


class CudaBackend(Backend):
    runs_ahead = True

    def __init__(
        self,
        plan: Plan | RankPlan,
        footprint: CudaFootprint,
        device: CudaDevice,
        group: Group | None = None,
    ) -> None:
        device.use()
        graph, memory = plan.graph, plan.memory
        self._graph, self._footprint, self._device = graph, footprint, device
        self._planned = memory
        self._most_padded = min(memory.step_tokens, footprint.sequences, LOGIT_ROWS)
        self._logit_rows = min(memory.step_tokens, LOGIT_ROWS)
        self._weights = CudaWeights(device, footprint, memory.weights_bytes)
        self._cache = device.allocate("cache", memory.cache_bytes)
        working = device.allocate("activations", memory.activation_bytes).zero_()
        pieces = iter(working.split([*memory.activations.values(), *memory.encoder.values()]))
        self._buffers = {name: next(pieces) for name in memory.activations}
        self._vision_buffers = {name: next(pieces) for name in memory.encoder}

        self._stacks: dict[Declared, list[Stack]] = {}
        for declared, runs in plan.binding.held.items():
            number = declared.number if isinstance(declared, ExpertWeights) else 0
            self._stacks[declared] = [
                self._weights.allocate(weight, kind, len(experts), number + experts.start)
                for weight, experts, kind in runs
            ]
        self._places: dict[Weight, tuple[Stack, int]] = {}
        self._slots, self._adapters = plan.adapter_slots, dict[Weight, tuple[Stack, Stack]]()
        for op in graph.ops:
            if self._slots and isinstance(op, ops.Linear):
                shrink, expand = (
                    self._weights.allocate(side, Dense(footprint.dtype), self._slots.count)
                    for side in self._slots.weights_beside(op.weight)
                )
                self._adapters[op.weight] = shrink, expand

        # E4M3 is held as bytes.
        name, slot_bytes = footprint.cache_dtype, memory.states * memory.state_bytes
        held = torch.uint8 if name == FLOAT8 else getattr(torch, name)
        blocks, slots = self._cache.split([memory.cache_bytes - slot_bytes, slot_bytes])
        self.program = Program(
            graph,
            device,
            self._kernels(),
            getattr(torch, footprint.dtype),
            self._buffers,
            self._stacks,
            self._adapters,
            pages(graph.caches, _table(blocks, held, memory.blocks)),
            state_slots(graph.states, _table(slots, torch.float32, memory.states)),
            group,
        )
        if graph.vision and (own := self._vision_buffers):
            dtype, count = (
                self.program.dtype,
                blocks_for(memory.view_tokens * graph.vision.merge**2),
            )
            keys: dict[Cache, torch.Tensor] = {}
            for cache in graph.vision.graph.caches:  # the layers take turns with the same memory
                size = count * cache.block_elements() * dtype.itemsize
                keys |= pages([cache], _table(own["keys"][:size], dtype, count))
            given = (device, self.program.kernels, dtype, own, self._stacks)
            self._encoder = Program(graph.vision.graph, *given, {}, keys, {}, group)
        self._batcher = Batcher(device, self._buffers["step"], graph.caches)
        self._sampler = sampler.Sampler(device)
        self._replays: dict[tuple[int, bool], Callable[[], None]] = {}
        self._memory = {
            "weights": [Releasable([self._weights.memory])],
            "kv_cache": [Releasable([self._cache]), Releasable([working])],
        }

    def warm_up(self) -> None:
        """The ranks of a stage take the same steps, so their collectives meet."""
        if not self._device.is_warmed_up:
            return
        footprint, most = self._footprint, self._most_padded
        sizes = {min(_padded(rows), most) for rows in range(1, most + 1)}
        given = (self._graph, self._planned, footprint.sequences)
        for adapter in (None, 0) if self._slots else (None,):
            if adapter is not None:
                self.clear_adapter(adapter)
            for chunks in warm_up.steps(
                *given, sizes if footprint.captures_graphs else [1], adapter
            ):
                self.step(chunks)
        if self._graph.vision and self._vision_buffers:
            self.encode(warm_up.view(self._graph.vision, self._planned))

    def release(self, part: str, keep: bool) -> None:
        self._device.use()
        self._replays.clear()  # they hold addresses
        self._device.forget_graphs()
        for memory in self._memory[part]:
            memory.release(keep)

    def restore(self, part: str) -> None:
        self._device.use()
        for index, memory in enumerate(self._memory[part]):
            memory.restore(zeroed=index > 0)

    def _kernels(self) -> TritonOps | TorchOps:
        if self._footprint.uses_triton:
            from firstlight.backends.cuda.triton_ops import TritonOps

            gpu, partial = self._footprint.gpu, self._buffers["split keys"].view(torch.float32)
            # The interpreter runs one block at a time.
            return TritonOps(gpu.capability, partial, 4 if gpu.is_stand_in else ATTENTION_BLOCKS)
        return TorchOps(self._device)

    def load(self, weight: Weight, part: int, first: int, rows: Rows) -> int:
        return self._weights.load(*self._place(weight), weight.first_row(part) + first, rows)

    def load_tensor(self, weight: Weight, part: int, values: torch.Tensor) -> int:
        return self._weights.copy(*self._place(weight), weight.first_row(part), values.detach())

    def _place(self, weight: Weight) -> tuple[Stack, int]:
        self._device.use()
        if not self._places:
            for declared, stacks in self._stacks.items():
                weights = declared if isinstance(declared, ExpertWeights) else [declared]
                places = ((stack, index) for stack in stacks for index in range(len(stack)))
                self._places.update(zip(weights, places, strict=True))
        return self._places[weight]

    def clear_adapter(self, slot: int) -> None:
        self._device.use()
        for stack in (stack for pair in self._adapters.values() for stack in pair):
            stack.values[slot].zero_()

    def load_adapter(self, slot: int, weight: Weight, part: int, shrink: Rows, expand: Rows) -> int:
        assert self._slots
        sides = zip(
            self._adapters[weight],
            self._slots.weights_beside(weight),
            (shrink, expand),
            strict=True,
        )
        return sum(
            self._weights.load(stack, slot, side.first_row(part), rows)
            for stack, side, rows in sides
        )

    def allocated_bytes(self) -> int:
        buffers = (self._cache, *self._buffers.values(), *self._vision_buffers.values())
        return self._weights.taken + sum(map(len, buffers))

    def residual(self, rows: int) -> torch.Tensor:
        return self.program.rows(self._graph.residual, rows)

    def progress(self) -> int:
        return self.program.ops_begun + (self._encoder.ops_begun if self._vision_buffers else 0)

    @torch.no_grad()
    def encode(self, view: View) -> Floats:
        self._device.use()
        vision, encoder = self._graph.vision, self._encoder
        assert vision
        patches = Patches(vision, view)
        for buffer, first, values in patches.inputs():
            rows = encoder.rows(buffer, patches.count)[first : first + len(values)]
            rows.copy_(self._device.upload(values))
        batcher = Batcher(self._device, self._vision_buffers["step"], vision.graph.caches)
        batch = batcher.upload([patches.chunk])
        encoder.run(Pass(batch, patches.count, None, 0, False))
        features = [encoder.rows(own, patches.count) for own in vision.features]
        return np.hstack([own.numpy() for own in self._device.download(features)()])

    def step(self, chunks: list[Chunk]) -> list[Sampled]:
        return self.start(chunks)()

    @torch.no_grad()
    def start(self, chunks: list[Chunk]) -> Callable[[], list[Sampled]]:
        self._device.use()
        samples, sampled_rows, rows = list[Sample](), [], 0
        for chunk in chunks:
            samples += chunk.samples
            sampled_rows += [rows + sample.offset for sample in chunk.samples]
            rows += len(chunk.token_ids)
        has_adapters = any(chunk.adapter is not None for chunk in chunks)
        is_replayed = (
            self._footprint.captures_graphs
            and rows == len(chunks) == len(samples) <= self._most_padded
            and not any(chunk.embeddings for chunk in chunks)
        )
        size = min(_padded(rows), self._most_padded) if is_replayed else rows
        batch = self._batcher.upload(chunks, size - rows)
        kept = (
            None if len(samples) == rows else self._device.upload(np.array(sampled_rows, np.int64))
        )

        def work() -> None:
            self.program.run(Pass(batch, size, kept, len(samples), has_adapters))

        if not is_replayed:
            work()
        elif replay := self._replays.get((size, has_adapters)):
            self.program.ops_begun += 1
            replay()
        else:
            work()
            self._replays[size, has_adapters] = self._device.capture(work)
        return self._sample(samples)

    def _sample(self, samples: list[Sample]) -> Callable[[], list[Sampled]]:
        if not (self._graph.closing and isinstance(op := self._graph.closing[-1], ops.Logits)):
            return list
        # The tokens stay here as well, where the next step can take them before the host has them.
        tokens, pieces = self._buffers["sampled"].view(torch.int32), []
        try:
            for first in range(0, len(samples), self._logit_rows):
                own = samples[first : first + self._logit_rows]
                chosen = tokens[first : first + len(own)]
                scored = self._sampler.sample(self.program.logits(op, first, len(own)), own, chosen)
                pieces.append((own, self._device.download([chosen, *scored])))
        except Exception as error:
            raise failure(op, error) from error

        def wait() -> list[Sampled]:
            try:
                arrived = [(own, copies()) for own, copies in pieces]
            except RuntimeError as error:
                raise failure(op, error) from error
            return [
                one
                for own, (chosen, *scored) in arrived
                for one in sampler.read(own, chosen, scored)
            ]

        return wait
