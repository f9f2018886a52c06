"""A progress bar for long jobs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LOG_SECONDS = 10  # between lines, where a bar cannot be redrawn


@contextmanager
def progress_bar(
    total: int, shown: bool, done: int = 0, verb: str = "Generating", rate: str = "tokens/s"
) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how many more are done, and how much that adds to the rate."""
    if not shown:
        yield lambda finished, tokens: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        verb,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[rate]:,.1f} " + rate,
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,  # drawing takes a core from the kernels
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total, completed=done, rate=0.0)
    started = logged = time.perf_counter()
    written = 0

    def advance(finished: int, tokens: int) -> None:
        nonlocal written, done, logged
        written, done, now = written + tokens, done + finished, time.perf_counter()
        bar.update(task, completed=done, rate=written / (now - started))
        if not bar.console.is_terminal and now - logged > _LOG_SECONDS:
            logged = now
            bar.console.print(f"{verb} {done}/{total}, {written / (now - started):,.1f} {rate}")

    with bar:
        yield advance
