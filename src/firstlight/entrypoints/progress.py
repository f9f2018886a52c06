"""A progress bar for offline generation."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how many outputs a step finished, and its count of tokens."""
    if not shown:
        yield lambda finished, tokens: None
        return
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        "Generating",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "{task.fields[rate]:,.1f} tokens/s",
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        refresh_per_second=2,  # drawing takes a core from the kernels
        redirect_stdout=False,
        redirect_stderr=False,
    )
    task = bar.add_task("", total=total, rate=0.0)
    started, written = time.perf_counter(), 0

    def advance(finished: int, tokens: int) -> None:
        nonlocal written
        written += tokens
        bar.update(task, advance=finished, rate=written / (time.perf_counter() - started))

    with bar:
        yield advance
