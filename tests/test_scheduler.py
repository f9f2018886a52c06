"""The scheduler under seeded random load, against a pretend cache that checks every read."""

import collections
import random

import pytest

from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.planner.memory import blocks_to_run
from firstlight.scheduler import Quota, Scheduler, Sequence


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


@pytest.mark.parametrize("seed", range(60))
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
    clients = rng.choice([[None], [1, 1, 1, 2], range(9)])
    while arrivals or lengths:
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            sequence = Sequence(
                rng.choice(themes)[: rng.randrange(1, 170)],
                salt=rng.choice([b"", b"", b"x"]),
                client=rng.choice(clients),
                images=rng.choice([(), (0, 9, 40, 41)]),
            )
            lengths[sequence] = min(longest, len(sequence.tokens) + rng.randrange(1, 70))
            scheduler.add(sequence)
        if lengths and rng.random() < 0.005:
            scheduler.remove(aborted := rng.choice(list(lengths)))
            del lengths[aborted]
        preemptions = scheduler.preemptions
        step = scheduler.schedule(rng.choice([None, Quota(rng.choice([1, 32]), 1)]))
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


class Driver:
    """Runs a scheduler, and notes the step in which each sequence got its first token."""

    def __init__(self, quota=None, **sizes):
        self.scheduler = Scheduler(
            **{"blocks": 999, "max_sequences": 8, "step_tokens": 999} | sizes
        )
        self.quota, self.steps, self.first_token, self.lengths = quota, [], {}, {}

    def add(self, client, prompt=5, outputs=1, new_tokens=50, **fields):
        tokens = random.Random(len(self.lengths)).choices(range(999), k=prompt)
        added = [Sequence(list(tokens), client=client, **fields) for _ in range(outputs)]
        for sequence in added:
            self.lengths[sequence] = prompt + new_tokens
            self.scheduler.add(sequence)
        return added

    def run(self, steps=10**4):
        while steps and (self.scheduler.running or self.scheduler.waiting):
            steps -= 1
            self.steps.append(self.scheduler.schedule(self.quota and Quota(*self.quota)))
            audit(self.scheduler)
            for sequence, _, end in self.steps[-1]:
                if end == len(sequence.tokens):
                    self.first_token.setdefault(sequence, len(self.steps))
                    sequence.tokens.append(0)
                    if len(sequence.tokens) == self.lengths[sequence]:
                        self.scheduler.remove(sequence)


@pytest.mark.parametrize("sizes", [{}, {"blocks": 6}, {"step_tokens": 6}, {"max_sequences": 64}])
@pytest.mark.parametrize("wide_clients", [1, 2])
def test_a_short_request_starts_within_steps_of_arriving_behind_wide_ones(sizes, wide_clients):
    driver = Driver(**sizes)
    for client in range(wide_clients):
        driver.add(client, outputs=100, new_tokens=25)
    driver.run(9)
    [short] = driver.add("short", prompt=2, new_tokens=3)
    driver.run()
    assert driver.first_token[short] - 9 <= 3 and len(driver.first_token) == len(driver.lengths)


def test_narrow_clients_are_first_come_first_served_and_never_preempted_for_a_seat():
    driver = Driver()
    order = [s for client in range(9) for s in driver.add(client, outputs=3, new_tokens=4 + client)]
    driver.run()
    assert list(driver.first_token) == order and not driver.scheduler.preemptions


def test_a_quota_cuts_a_long_prompt_and_a_wide_client_but_never_a_stream():
    driver = Driver(quota=(32, 1), max_sequences=256)
    [stream] = driver.add("stream", new_tokens=90)
    driver.run(1)
    driver.add("wide", prompt=1, outputs=200, new_tokens=2)
    driver.add("long", prompt=700, new_tokens=1)
    driver.run(60)
    assert all(stream in (work.sequence for work in step) for step in driver.steps)
    assert max(sum(end - start for _, start, end in step) for step in driver.steps) <= 1 + 2 * 32
    assert len(driver.first_token) == 202


def test_a_short_prompt_shares_steps_with_a_long_one_but_its_like_does_not():
    driver = Driver(quota=(32, 1))
    [long] = driver.add("long", prompt=1000)
    driver.run(2)
    [short], [other] = driver.add("short", prompt=40), driver.add("other", prompt=900)
    driver.run()
    first = driver.first_token
    assert first[short] <= 2 + 3 and first[long] <= 1040 / 32 + 2 and first[other] > 1900 / 32


def test_a_quota_limits_the_images_that_a_step_encodes():
    driver = Driver(quota=(500, 2))
    driver.add("a", prompt=100, new_tokens=1, images=(5, 20, 35, 50, 65))
    driver.run()
    assert [work[1:] for [work] in driver.steps] == [(0, 35), (35, 65), (65, 100)]
