"""The few things that differ between a GPU and the CPU tensors that stand in for one in tests."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from firstlight.errors import refusal, size_text

_STAGING_BYTES = 16 * 2**20
_SEGMENT_BYTES = 2 * 2**20


class CudaDevice:
    def __init__(self, name: str) -> None:
        self.torch = torch.device(name)
        self.is_real = self.torch.type == "cuda"
        self._staging: list[tuple[torch.Tensor, torch.cuda.Event]] = []
        self._pool: Any = None
        self._stream: Any = None

    @property
    def is_warmed_up(self) -> bool:
        """Whether steps are rehearsed at start. CPU tensors have nothing to compile."""
        return self.torch.type != "cpu"

    def use(self) -> None:
        """Triton launches on the calling thread's current device."""
        if self.is_real:
            torch.cuda.set_device(self.torch)

    def allocate(self, purpose: str, size: int) -> torch.Tensor:
        """In whole segments of PyTorch's allocator. A trainer's tensor could settle in what was
        left of one, and keep all of it from being freed in sleep."""
        try:
            whole = -(-size // _SEGMENT_BYTES) * _SEGMENT_BYTES
            return torch.empty(whole, dtype=torch.uint8, device=self.torch)[:size]
        except RuntimeError as error:
            raise refusal(
                "allocation-refused",
                f"{self.torch} refused the memory for the {purpose}",
                found=str(error).partition("\n")[0][:200],
                expected=size_text(size),
                fix="Something has taken memory since the plan was made. Start again, or lower "
                "--gpu-memory-utilization.",
            ) from None

    def pin(self, memory: torch.Tensor) -> None:
        """In place, as PyTorch's own pinned memory comes in powers of two."""
        if self.is_real and len(memory):
            runtime, address = cast(Any, torch.cuda).cudart(), memory.data_ptr()
            if status := int(runtime.cudaHostRegister(address, len(memory), 0)):
                raise refusal(
                    "allocation-refused",
                    "The driver refused to pin the offloaded weights",
                    found=f"CUDA error {status}",
                    expected=f"{size_text(len(memory))} of pinned memory",
                    fix="Lower --cpu-offload-gb.",
                )
            weakref.finalize(self, lambda _: runtime.cudaHostUnregister(address), memory)

    def held_bytes(self) -> int:
        """By PyTorch, in use or cached."""
        return torch.cuda.memory_reserved(self.torch) if self.is_real else 0

    def upload(self, array: NDArray[Any], into: torch.Tensor | None = None) -> torch.Tensor:
        """It does not wait. PyTorch keeps the pinned copy until the transfer is over."""
        source = torch.from_numpy(array)
        source = source.pin_memory() if self.is_real else source
        if into is None:
            return source.to(self.torch, non_blocking=True)
        return into.copy_(source, non_blocking=True)

    def stream_in(self, array: NDArray[Any]) -> torch.Tensor:
        """An array's bytes, by way of two pinned buffers: one fills while the other is sent."""
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if not self.is_real:
            return torch.tensor(data)
        while len(self._staging) < 2:
            pinned = torch.empty(_STAGING_BYTES, dtype=torch.uint8, pin_memory=True)
            self._staging.append((pinned, torch.cuda.Event()))
        arrived = torch.empty(len(data), dtype=torch.uint8, device=self.torch)
        for first in range(0, len(data), _STAGING_BYTES):
            self._staging.reverse()
            (pinned, sent), piece = self._staging[0], data[first : first + _STAGING_BYTES]
            sent.synchronize()
            pinned.numpy()[: len(piece)] = piece
            arrived[first : first + len(piece)].copy_(pinned[: len(piece)], non_blocking=True)
            sent.record()
        return arrived

    def download(self, tensors: list[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
        """Starts the copies, and gives a function that waits for them and for nothing later."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        if not self.is_real:
            return lambda: copies
        done = torch.cuda.Event()
        done.record()

        def wait() -> list[torch.Tensor]:
            done.synchronize()
            return copies

        return wait

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`work` must have run once already, so that it has nothing left to compile."""
        if not self.is_real:
            return work
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        # Destroying a graph can free the cuBLAS workspace of its stream, so no other engine shares
        # ours. And the collector must not destroy another engine's graph during a capture.
        self._stream, collects = self._stream or torch.cuda.Stream(self.torch), gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                work()
        finally:
            if collects:
                gc.enable()
        return graph.replay

    def forget_graphs(self) -> None:
        """A pool goes with its last graph, and cannot be named again."""
        self._pool = None

    def multiply(self, x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
        """By cuBLAS, which can give a float32 result of 16-bit operands."""
        if self.torch.type == "cpu":
            out.copy_(x.float() @ weight.float().T)
        elif out.dtype == x.dtype:
            torch.mm(x, weight.T, out=out)
        else:
            torch.mm(x, weight.T, out_dtype=out.dtype, out=out)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float) -> Any:
        """Flash attention on [1, head, token, dimension]. The queries are the last of the keys.

        The public function would align its causal mask with the first.
        """
        if self.torch.type != "cpu":
            flash = torch.ops.aten._scaled_dot_product_flash_attention
            return flash(q, k, v, is_causal=True, scale=scale)[0]
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        scores = (scale * q.float() @ k.float().mT).masked_fill(~seen, -torch.inf)
        return scores.softmax(3) @ v.float()

    def multiply_float8(
        self,
        x: torch.Tensor,
        row_scales: torch.Tensor,
        weight: torch.Tensor,
        scales: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """`scales` are [1, output], and `out` is bfloat16."""
        if self.torch.type == "cpu":
            out.copy_(x.float() @ weight.float().T * row_scales[:, None] * scales)
        else:
            torch._scaled_mm(x, weight.T, row_scales[:, None], scales, out_dtype=out.dtype, out=out)
