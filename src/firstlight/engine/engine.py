"""The loop: schedule, run, record."""

from __future__ import annotations

import random
from typing import Protocol

from firstlight.engine.choice import Choice
from firstlight.engine.outputs import Update
from firstlight.engine.request import Request
from firstlight.engine.startup import Startup
from firstlight.errors import Problem
from firstlight.graph.batch import NO_TOKEN, Chunk, Drawn
from firstlight.scheduler import Scheduler, Sequence


class Runner(Protocol):
    """One worker, or anything that spreads a step over several."""

    def step(self, chunks: list[Chunk]) -> list[Drawn]: ...


class Engine:
    """One thread at a time may use it."""

    def __init__(self, startup: Startup, runner: Runner) -> None:
        plan = startup.plan
        self.startup, self.runner = startup, runner
        self.scheduler = Scheduler(
            blocks=plan.memory.blocks,
            max_sequences=plan.settings.max_num_seqs,
            step_tokens=plan.memory.step_tokens,
            window=plan.graph.window,
            prefix_caching=plan.settings.enable_prefix_caching,
        )
        self._seeds = random.Random(plan.settings.seed)
        self._choices: dict[Sequence, Choice] = {}
        self._unfinished: dict[Request, set[Choice]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    def add(self, request: Request) -> None:
        seed = request.params.seed
        seed = self._seeds.getrandbits(64) if seed is None else int(seed)
        self._unfinished[request] = set()
        for index in range(request.params.n):
            choice = Choice(request, index, seed + index, self.startup.tokenizer)
            self._choices[choice.sequence] = choice
            self._unfinished[request].add(choice)
            self.scheduler.add(choice.sequence)

    def abort(self, request: Request) -> None:
        for choice in list(self._unfinished.get(request, ())):
            self._retire(choice)

    def step(self) -> list[Update]:
        try:
            work = self.scheduler.schedule()
            choices = [self._choices[sequence] for sequence, _, _ in work]
            chunks = [self._choices[sequence].chunk(start, end) for sequence, start, end in work]
            answers = iter(self.runner.step(chunks) if chunks else ())
        except BaseException:
            # The prefix cache now lists blocks that may never have been written.
            self.scheduler.pool.forget_all()
            raise
        updates = []
        for choice, chunk in zip(choices, chunks, strict=True):
            for draw, drawn in zip(chunk.draws, answers, strict=False):
                if choice.sequence not in self._choices:
                    continue  # its request failed earlier in this step
                if drawn.token == NO_TOKEN:
                    updates.append(self._fail(choice))
                elif update := choice.record(draw, drawn):
                    updates.append(update)
                    if update.finish_reason:
                        self._retire(choice)
        return updates

    def _retire(self, choice: Choice) -> None:
        self.scheduler.remove(choice.sequence)
        del self._choices[choice.sequence]
        self._unfinished[choice.request].remove(choice)
        if not self._unfinished[choice.request]:
            del self._unfinished[choice.request]

    def _fail(self, choice: Choice) -> Update:
        for block in choice.sequence.blocks[choice.sequence.first_held :]:
            self.scheduler.pool.forget(block)
        self.abort(choice.request)
        half = self.startup.plan.footprint.cache_dtype == "float16"
        problem = Problem(
            "non-finite-logits",
            "The model's output is not a number",
            f"infinite or NaN logits after {choice.written} output tokens",
            "finite logits",
            "Use --dtype bfloat16." if half else "Check the checkpoint for damaged weights.",
        )
        return Update(choice.request, choice.index, NO_TOKEN, failure=problem)
