"""Where the ranks will live: this process, child processes, or a Ray cluster."""

from __future__ import annotations

import importlib.util
import os
import socket
from pathlib import Path

from firstlight.errors import refusal
from firstlight.hardware import Cluster, Cpu
from firstlight.settings import Settings


def running_cluster() -> str | None:
    """The address that RAY_ADDRESS names or `ray start` left here, if something listens there."""
    address = os.environ.get("RAY_ADDRESS", "auto")
    try:
        if address == "auto":
            temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
            address = Path(temporary, "ray/ray_current_cluster").read_text().strip()
        host, _, port = address.rpartition(":")
        # Ray itself would keep trying a cluster that has gone for minutes.
        socket.create_connection((host, int(port)), timeout=3).close()
    except (OSError, ValueError, OverflowError):
        return None
    return address


def find_cluster(settings: Settings, cpu: Cpu) -> Cluster | None:
    """None if the ranks stay on this machine."""
    named, has_ray = settings.distributed_executor_backend, bool(importlib.util.find_spec("ray"))
    if named != "ray" and (named or settings.ranks <= cpu.cores or not has_ray):
        return None
    here = {"distributed_executor_backend": "mp"}
    if not has_ray:
        fix = "Run `pip install '.[ray]'` in Firstlight's folder, on every node."
        what, expected = "The ray executor needs Ray", "Firstlight's ray extra"
        raise refusal(
            "missing-extra", what, found="no ray package", expected=expected, fix=fix, changes=here
        )
    if (address := running_cluster()) is None:
        if named is None:
            return None
        raise refusal(
            "no-cluster",
            "No Ray cluster is running here",
            found=f"nothing at {os.environ.get('RAY_ADDRESS', 'the default address')}",
            expected="a cluster that this machine has joined",
            fix="Run `ray start --head` here, and `ray start --address` on the other nodes.",
            changes=here,
        )
    from firstlight.executor import ray_cluster

    ray_cluster.join(address)
    return ray_cluster.survey_cluster(settings)
