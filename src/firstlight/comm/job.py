"""The processes of a torchrun job that make up one engine, and plain messages between them."""

from __future__ import annotations

import itertools
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from firstlight.errors import refusal, show

# The ranks of a job may reach the engine minutes apart, as each loads its trainer's model.
_PATIENCE = timedelta(minutes=30)
_meetings = itertools.count()


@dataclass(frozen=True)
class Job:
    """Each run of `size` ranks of the job is one engine."""

    job_rank: int
    size: int
    local_rank: int
    neighbours: int  # the job's ranks on this machine, whichever their engine

    @classmethod
    def here(cls, size: int) -> Job:
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        given = {name: os.environ.get(name, default) for name, default in defaults.items()}
        rank, world, local, neighbours = (int(v) if v.isdecimal() else -1 for v in given.values())
        is_joined = size == 1 or {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
        if not (0 <= rank < world and world % size == 0 and local >= 0 < neighbours and is_joined):
            raise refusal(
                "no-job",
                "external_launcher needs a job whose ranks make whole engines",
                found=", ".join(f"{name}={show(value)}" for name, value in given.items()),
                expected=f"a WORLD_SIZE that is a multiple of {size}, MASTER_ADDR and MASTER_PORT",
                fix=f"Start it with `torchrun --nproc-per-node {size}`, or name no executor.",
                changes={"distributed_executor_backend": None},
            )
        return cls(rank, size, local, neighbours)

    @property
    def rank(self) -> int:
        return self.job_rank % self.size

    @cached_property
    def store(self) -> Any:
        """A corner of the job's own that is new each time, as all the ranks meet in one order."""
        import torch.distributed as dist

        if dist.is_initialized():
            shared = dist.distributed_c10d._get_default_store()
        else:
            shared, _, _ = next(dist.rendezvous("env://", timeout=_PATIENCE))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(
            f"firstlight {attempt} {self.job_rank // self.size} {next(_meetings)}", shared
        )

    def exchange(self, topic: str, own: bytes) -> list[bytes]:
        """Every rank's word on a topic that has not come up before."""
        if self.size == 1:
            return [own]
        keys = [f"{topic} {rank}" for rank in range(self.size)]
        try:
            self.store.set(keys[self.rank], own)
            self.store.wait(keys, _PATIENCE)
            return [self.store.get(key) for key in keys]
        except RuntimeError as error:
            what, fix = "The engine's ranks did not meet", "Make the same LLM on every rank."
            raise refusal(
                "link-failed", what, found=str(error)[:200], expected="all", fix=fix
            ) from None
