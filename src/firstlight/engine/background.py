"""Runs an engine on its own thread, for callers on an event loop."""

from __future__ import annotations

import asyncio
import logging
import queue
import threading
from collections.abc import Callable, Iterable
from functools import partial

from firstlight.engine.engine import Engine
from firstlight.engine.outputs import Update
from firstlight.engine.request import Request
from firstlight.errors import FirstlightError, Problem, show

logger = logging.getLogger("firstlight")


class Job:
    """The updates of some requests. Iterating gives a list of all that came since the last one."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.cancelled = False
        self._choices_left = sum(request.params.n for request in requests)
        self._pending: list[Update] = []
        self._failure: Problem | None = None
        self._changed = asyncio.Event()

    def deliver(self, update: Update) -> None:
        if update.failure:
            return self.fail(update.failure)
        self._pending.append(update)
        self._choices_left -= update.finish_reason is not None
        return self._changed.set()

    def fail(self, problem: Problem) -> None:
        self._failure = problem
        self._changed.set()

    def cancel(self) -> None:
        self.cancelled = True
        self._changed.set()

    def __aiter__(self) -> Job:
        return self

    async def __anext__(self) -> list[Update]:
        while not self._pending and self._choices_left and not (self._failure or self.cancelled):
            self._changed.clear()
            await self._changed.wait()
        if self._pending:
            updates, self._pending = self._pending, []
            return updates
        if self._failure:
            raise FirstlightError(self._failure)
        raise StopAsyncIteration


class BackgroundEngine:
    """Every method is for the event loop's thread. `on_death` is called there if a step crashes."""

    def __init__(self, engine: Engine, on_death: Callable[[], None] = lambda: None) -> None:
        self.startup = engine.startup
        self.failure: Problem | None = None
        self._engine, self._on_death = engine, on_death
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._jobs: dict[Request, Job] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    def submit(self, requests: list[Request]) -> Job:
        """The caller must `release` the job, whether or not it finished."""
        if self.failure:
            raise FirstlightError(self.failure)
        job = Job(requests)
        self._jobs.update(dict.fromkeys(requests, job))
        self._commands.put(partial(_each, self._engine.add, requests))
        return job

    def release(self, job: Job) -> None:
        job.cancel()
        held = [request for request in job.requests if self._jobs.pop(request, None)]
        self._commands.put(partial(_each, self._engine.abort, held))

    def _run(self) -> None:
        try:
            while self._obey():
                if updates := self._engine.step():
                    self._loop.call_soon_threadsafe(self._deliver, updates)
        except Exception as error:
            logger.exception("The engine stopped")
            self._loop.call_soon_threadsafe(self._die, error)

    def _obey(self) -> bool:
        """Carries out commands until there is a step to run. False means stop."""
        while not (self._engine.busy and self._commands.empty()):
            if (command := self._commands.get()) is None:
                return False
            command()
        return True

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if job := self._jobs.get(update.request):
                job.deliver(update)

    def _die(self, error: Exception) -> None:
        fix = "Restart the server. Its log has the details, for a bug report."
        self.failure = Problem("engine-dead", "The engine stopped", show(error), "no error", fix)
        for job in self._jobs.values():
            job.fail(self.failure)
        self._on_death()


def _each(action: Callable[[Request], None], requests: Iterable[Request]) -> None:
    for request in requests:
        action(request)
