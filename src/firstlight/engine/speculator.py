"""Adds drafted rows to a step, and afterwards keeps those that were right."""

from __future__ import annotations

from firstlight.engine.choice import Choice
from firstlight.engine.drafts import Prices
from firstlight.engine.stats import Stats
from firstlight.graph.batch import NO_TOKEN, Chunk, Sample, Sampled
from firstlight.planner import Plan
from firstlight.scheduler import Scheduler


class Speculator:
    def __init__(self, plan: Plan, scheduler: Scheduler, stats: Stats) -> None:
        self._lookup, self._step_tokens = plan.lookup, plan.memory.step_tokens
        self._scheduler, self._stats, self._prices = scheduler, stats, Prices()
        # A launcher's ranks each schedule for themselves, and must all do so alike. In a pipeline,
        # a step's time is not its own.
        is_external = plan.settings.distributed_executor_backend == "external_launcher"
        self._is_timed = (plan.ranks.count if is_external else plan.ranks.pipeline) == 1

    def observe(self, sequences: int, drafted: int | None, seconds: float) -> None:
        if drafted is not None and self._is_timed:
            self._prices.observe(sequences, drafted, seconds)

    def draft(self, started: list[tuple[Choice, Chunk]]) -> int | None:
        """Adds drafted rows to a step that only decodes, and gives their number."""
        if not self._lookup or len(started) > self._lookup.sequences:
            return None
        if not all(len(c.token_ids) == len(c.samples) == 1 and own.written for own, c in started):
            return None
        price, rows = self._prices.of(len(started)), 0
        spare, cache = self._step_tokens - len(started), self._scheduler.cache
        for choice, chunk in started:
            draft = choice.draft(price)[: spare - rows]
            if draft and (count := cache.room_for_draft(choice.sequence, len(draft))):
                choice.extend(chunk, draft[:count])
            if (count := len(chunk.token_ids)) > 1:
                chunk.saves = [*chunk.saves, *cache.save_draft(choice.sequence, count)]
                rows += count - 1
        return rows

    def verify(
        self, choice: Choice, chunk: Chunk, answers: list[tuple[Sample, Sampled]]
    ) -> list[tuple[Sample, Sampled]]:
        """The answers of the rows that were drafted rightly, and of the one before them."""
        if choice.has_sampled(chunk.start):
            return []
        if any(sampled.token == NO_TOKEN for _, sampled in answers):
            # A wrong draft may have caused it, so the step is done again without any.
            choice.stop_drafting()
            answers = []
        right = 0
        while right + 1 < len(answers) and answers[right][1].token == chunk.token_ids[right + 1]:
            right += 1
        answers = answers[: right + 1]
        if chunk.tables is choice.sequence.tables:  # it has not been preempted since
            if answers:
                self._scheduler.cache.commit(choice.sequence, right, len(chunk.token_ids) - 1)
            else:
                self._scheduler.preempt(choice.sequence)
        self._stats.drafts += 1
        self._stats.draft_tokens += len(chunk.token_ids) - 1
        self._stats.accepted_tokens += right
        return answers
