"""The scheduler under seeded random load, against a pretend cache that checks every read."""

import collections
import random

import pytest

from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.planner.memory import blocks_to_run
from firstlight.scheduler import Scheduler, Sequence


def audit(scheduler):
    held = collections.Counter(b for s in scheduler.running for b in s.blocks[s.first_held :])
    pool = scheduler.pool
    assert {block: count for block, count in enumerate(pool.holders) if count} == held
    assert pool.free == pool.capacity - len(held)


def run_step(step, cache, window):
    """A slot holds the hash of its whole prefix, as real keys and values depend on all of it."""

    def slot(sequence, position):
        return sequence.blocks[position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def content(sequence, position):
        return hash((sequence.salt, *sequence.tokens[: position + 1]))

    for sequence, start, end in step:
        cache.update({slot(sequence, p): content(sequence, p) for p in range(start, end)})
    for sequence, start, end in step:
        first = max(0, start + 1 - window) if window else 0
        assert all(cache[slot(sequence, p)] == content(sequence, p) for p in range(first, end))


@pytest.mark.parametrize("seed", range(40))
def test_random_load(seed):
    rng = random.Random(seed)
    window, budget = rng.choice([None, None, 1, 33, 70]), rng.choice([1, 17, 64, 500])
    longest, most = 200, rng.choice([1, 3, 50])
    scheduler = Scheduler(
        blocks=blocks_to_run(longest, window, budget) + rng.choice([0, 0, 3, 30]),
        max_sequences=most,
        step_tokens=budget,
        window=window,
        prefix_caching=rng.random() < 0.8,
    )
    themes = [rng.choices(range(9), k=longest) for _ in range(2)]
    arrivals, lengths, cache = 14, {}, {}
    while arrivals or lengths:
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            sequence = Sequence(
                rng.choice(themes)[: rng.randrange(1, 170)], salt=rng.choice([b"", b"", b"x"])
            )
            lengths[sequence] = min(longest, len(sequence.tokens) + rng.randrange(1, 70))
            scheduler.add(sequence)
        if lengths and rng.random() < 0.005:
            scheduler.remove(aborted := rng.choice(list(lengths)))
            del lengths[aborted]
        preemptions = scheduler.preemptions
        step = scheduler.schedule()
        assert step or not lengths, f"stuck after {preemptions} preemptions"
        assert len(step) <= most and sum(end - start for _, start, end in step) <= budget
        assert all(start < end for _, start, end in step)
        audit(scheduler)
        run_step(step, cache, window)
        for sequence, _, end in step:
            if end == len(sequence.tokens):
                sequence.tokens.append(rng.randrange(9))
                if len(sequence.tokens) == lengths[sequence]:
                    scheduler.remove(sequence)
                    del lengths[sequence]
    assert scheduler.pool.free == scheduler.pool.capacity


def started(scheduler, tokens, **fields):
    scheduler.add(sequence := Sequence(list(tokens), **fields))
    scheduler.schedule()
    scheduler.remove(sequence)
    return sequence


def test_prefixes_are_reused_in_whole_blocks_short_of_the_last_token():
    scheduler = Scheduler(blocks=20, max_sequences=4, step_tokens=500)
    assert [started(scheduler, range(n)).reused for n in (100, 100, 96, 97)] == [0, 96, 64, 96]
    assert started(scheduler, range(100), salt=b"other").reused == 0
    assert started(scheduler, range(100), reusable=40).reused == 32


def test_siblings_share_a_prompt_within_one_step():
    scheduler = Scheduler(blocks=20, max_sequences=4, step_tokens=500)
    for _ in range(3):
        scheduler.add(Sequence(list(range(70))))
    assert [(start, end) for _, start, end in scheduler.schedule()] == [(0, 70), (64, 70), (64, 70)]


def test_eviction_takes_the_tail_of_the_oldest_prefix():
    scheduler = Scheduler(blocks=4, max_sequences=4, step_tokens=500)
    started(scheduler, range(97))
    started(scheduler, range(500, 533))
    assert started(scheduler, range(97)).reused == 64


def test_blocks_that_hold_nothing_are_used_before_untouched_ones():
    scheduler = Scheduler(blocks=10**9, max_sequences=4, step_tokens=500, prefix_caching=False)
    for first in range(50):
        started(scheduler, range(first, first + 64))
    assert len(scheduler.pool.holders) == 2
