"""Weights from a trainer to servers, over gloo. Only JSON and the tensors' bytes are sent.

The trainer is rank 0. It asks each server over HTTP to receive a list of tensors. Each server says
through the store whether it will, and only then is anything broadcast.
"""

from __future__ import annotations

import json
import math
import socket
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch

from firstlight.comm.group import circle, open_store
from firstlight.errors import FirstlightError, refusal, show
from firstlight.hardware.cluster import find_link

_PATIENCE = timedelta(minutes=5)

Entry = tuple[str, str, Sequence[int]]  # a tensor's name, type and shape


def _failed(found: object) -> FirstlightError:
    what, fix = "The transfer of weights failed", "Correct that, and send them again."
    return refusal("transfer-failed", what, found=str(found)[:600], expected="no error", fix=fix)


class Transfer:
    def __init__(self, address: str, port: int, rank: int, size: int) -> None:
        self._rank, self._size, self._round = rank, size, 0
        try:
            listener = socket.create_server((address, port)) if rank == 0 else None
            self.store = open_store((address, port), size, listener, _PATIENCE)
            self._circle = circle(
                self.store, "weights", rank, size, find_link(address)[0], _PATIENCE
            )
        except (OSError, RuntimeError) as error:
            raise _failed(error) from None

    def send(self, pairs: Iterable[tuple[str, torch.Tensor]]) -> None:
        self._round += 1
        try:
            answers = [
                json.loads(self.store.get(f"{self._round} {r}")) for r in range(1, self._size)
            ]
            if (refused := next((a for a in answers if isinstance(a, str)), None)) is not None:
                self.store.set(f"{self._round} go", b"no")
                raise _failed(refused)
            self.store.set(f"{self._round} go", b"yes")
            self._send(answers[0], iter(pairs))
        except RuntimeError as error:
            raise _failed(error) from None

    def _send(self, entries: list[Any], pairs: Iterator[tuple[str, torch.Tensor]]) -> None:
        for entry in entries:
            try:
                name, tensor = next(pairs, (None, torch.empty(0)))
                if (
                    own := [name, str(tensor.dtype).removeprefix("torch."), [*tensor.shape]]
                ) != entry:
                    raise _failed(f"{show(own)} where {show(entry)} was announced")
                data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
            except BaseException:
                self._broadcast(torch.zeros(1))  # so that no server is left waiting
                raise
            self._broadcast(torch.ones(1))
            self._broadcast(data)
        if extra := next(pairs, None):
            raise _failed(f"{show(extra[0])}, which was not announced")

    def decline(self, reason: str) -> None:
        self._answer(reason)

    def receive(self, entries: Sequence[Entry]) -> Iterator[tuple[str, torch.Tensor]]:
        """It returns once every server has agreed. The result must then be read to its end."""
        self._answer(entries)
        try:
            if self.store.get(f"{self._round} go") != b"yes":
                raise _failed("another server refused them")
        except RuntimeError as error:
            raise _failed(error) from None
        return map(self._receive, entries)

    def _receive(self, entry: Entry) -> tuple[str, torch.Tensor]:
        name, dtype, shape = entry[0], getattr(torch, entry[1]), entry[2]
        try:
            if not self._broadcast(torch.empty(1)):
                raise _failed(f"the trainer stopped before {show(name)}")
            data = self._broadcast(
                torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8)
            )
        except RuntimeError as error:
            raise _failed(error) from None
        return name, data.view(dtype).view(*shape)

    def _answer(self, answer: object) -> None:
        self._round += 1
        try:
            self.store.set(f"{self._round} {self._rank}", json.dumps(answer))
        except RuntimeError as error:
            raise _failed(error) from None

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        self._circle.broadcast(tensor, 0).wait()
        return tensor
