"""Threads and memory follow a container's limits."""

import os

import pytest

from firstlight.hardware import probe_cpu

GIB = 2**30
MEMINFO = "MemTotal: 67108864 kB\nMemFree: 1 kB\nMemAvailable: 33554432 kB\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores of two threads each, and 64 GiB of which half is free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))

    def probe(files):
        siblings = {
            f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 8},{i % 8 + 8}"
            for i in range(16)
        }
        for name, text in {"proc/meminfo": MEMINFO, **siblings, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))
        cpu = probe_cpu(tmp_path)
        return cpu.cores, cpu.total_bytes / GIB, cpu.free_bytes / GIB

    return probe


def test_no_container(machine):
    assert machine({}) == (8, 64, 32)


def test_cgroup_2_with_the_limit_on_a_parent(machine):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/cpu.max": "max 100000",
        "sys/fs/cgroup/pod/app/memory.max": "max",
        "sys/fs/cgroup/pod/cpu.max": "350000 100000",
        "sys/fs/cgroup/pod/memory.max": 8 * GIB,
        "sys/fs/cgroup/pod/memory.current": 5 * GIB,
        "sys/fs/cgroup/pod/memory.stat": f"active_file {GIB}\ninactive_file {2 * GIB}\n",
    }
    assert machine(files) == (3, 8, 6)


def test_cgroup_1_mounted_at_the_containers_own_group(machine):
    files = {
        "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": 50_000,
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": 100_000,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
    }
    assert machine(files) == (1, 4, 3)
