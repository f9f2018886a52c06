"""A container's limits, from control groups of either version."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path


def read_text(path: Path) -> str:
    """A kernel file's text, or nothing where this system lacks the file."""
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_table(path: Path) -> dict[str, int]:
    rows = (line.replace(":", " ").split() for line in read_text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _numbers(*paths: Path) -> list[int]:
    """Leaves out "max" and -1, which mean that there is no limit."""
    return [int(word) for path in paths for word in read_text(path).split() if word.isdigit()]


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and each one above it, since any of them may set the limit."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / part for part in (relative, *relative.parents))


def cpu_quotas(root: Path) -> Iterator[float]:
    """Each limit on CPU time, in cores."""
    for group in _groups(root, "cpu"):
        files = (group / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        if len(numbers := _numbers(*files)) == 2:
            yield numbers[0] / numbers[1]


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Each limit on memory, and how much of it is free."""
    for group in _groups(root, "memory"):
        if limit := _numbers(group / "memory.max", group / "memory.limit_in_bytes"):
            used = sum(_numbers(group / "memory.current", group / "memory.usage_in_bytes"))
            stat = read_table(group / "memory.stat")
            # Cached files count as used, but give way to us.
            cached = sum(
                stat.get(f"total_{name}", stat.get(name, 0))
                for name in ("active_file", "inactive_file")
            )
            yield limit[0], max(0, limit[0] - max(0, used - cached))
