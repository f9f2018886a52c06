"""The scheduler under seeded random load, against a pretend cache that checks every read."""

import collections
import itertools
import random

import pytest

from firstlight.cache import CacheManager, Sequence
from firstlight.graph.batch import MOST_SAVES
from firstlight.graph.cache import BLOCK_TOKENS
from firstlight.planner.memory import blocks_to_run
from firstlight.scheduler import Quota, Scheduler


def scheduler_of(blocks, windows=(None,), states=0, prefix_caching=True, **sizes):
    return Scheduler(CacheManager(blocks, windows, states, prefix_caching), **sizes)


def audit(scheduler):
    pool, running = scheduler.cache.pool, scheduler.running
    held = collections.Counter(
        block
        for sequence in running
        for table, first in zip(sequence.tables, sequence.first_held, strict=True)
        for block in table[first:]
    )
    assert {block: count for block, count in enumerate(pool.holders) if count} == held
    assert pool.free == pool.capacity - len(held)


class Memory:
    """A place holds the hash of its whole prefix, as real keys and states depend on all of it."""

    def __init__(self, windows, has_states):
        self.windows, self.has_states, self.blocks, self.states = windows, has_states, {}, {}

    def run(self, chunks):
        """Each is its work, its tables as they were, and its tokens with any draft."""
        for work, tables, tokens, prefixes in chunks:
            for group, table in enumerate(tables):
                for at in range(work.start, len(tokens)):
                    self.blocks[table[at // BLOCK_TOKENS], at % BLOCK_TOKENS] = group, prefixes[at]
        written = [slot for work, *_ in chunks for _, slot in work.saves]
        assert len(written) == len(set(written))
        for work, tables, tokens, prefixes in chunks:
            for group, (table, window) in enumerate(zip(tables, self.windows, strict=True)):
                for at in range(max(0, work.start + 1 - window) if window else 0, len(tokens)):
                    found = self.blocks[table[at // BLOCK_TOKENS], at % BLOCK_TOKENS]
                    assert found == (group, prefixes[at])
            if self.has_states:
                own = [slot for _, slot in work.saves]
                assert work.state in own or work.state not in written
                assert len(own) <= MOST_SAVES and work.saves == sorted(
                    work.saves, key=lambda s: s[0]
                )
                began = None if work.state is None else self.states[work.state]
                assert began == (prefixes[work.start - 1] if work.start else None)
                self.states |= {slot: prefixes[work.start + n - 1] for n, slot in work.saves}


def prefixes_of(sequence, tokens):
    root = hash((sequence.salt, sequence.adapter))
    return list(itertools.accumulate(tokens, lambda *both: hash(both), initial=root))[1:]


@pytest.mark.parametrize("seed", range(80))
def test_random_load(seed, monkeypatch):
    """With cache groups, states, adapters, drafts that are rolled back, and steps in flight."""
    monkeypatch.setattr("firstlight.cache.states.SNAPSHOT_TOKENS", 64)
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (1,), (70,), (None, 33, 33), (70, None), (33, 70)])
    budget, most, depth = (
        rng.choice([3, 17, 64, 500]),
        rng.choice([1, 3, 50]),
        rng.choice([1, 1, 3]),
    )
    longest, states = 240, rng.choice([0, 0, 1, 2, 4, 30])
    scheduler = scheduler_of(
        blocks_to_run(longest, windows, budget) + rng.choice([0, 0, 3, 60]),
        windows,
        states,
        prefix_caching=rng.random() < 0.8,
        max_sequences=most,
        step_tokens=budget,
        max_adapters=1,
        depth=depth,
    )
    cache, memory = scheduler.cache, Memory(windows, bool(states))
    themes = [rng.choices(range(9), k=longest) for _ in range(2)]
    clients, arrivals = rng.choice([[None], [1, 1, 1, 2], range(9)]), 12
    # Each sequence's whole text: most go on as their theme does, so that outputs are hit too.
    texts, in_flight = {}, collections.deque()

    def arrive():
        prompt, theme = rng.randrange(1, 170), rng.choice(themes)
        fields = {
            "salt": rng.choice([b"", b"", b"x"]),
            "adapter": rng.choice([None] * 4 + [b"a", b"b"]),
        }
        fields |= {"client": rng.choice(clients), "images": rng.choice([(), (0, 9, 40, 41)])}
        sequence = Sequence(theme[:prompt], **fields)
        output = theme[prompt:] if rng.random() < 0.7 else rng.choices(range(9), k=70)
        texts[sequence] = sequence.tokens + output[: rng.randrange(1, 70)]
        scheduler.add(sequence)

    def chunk(work, spare):
        sequence, right, draft = work.sequence, 0, []
        if work.start + 1 == work.end == len(sequence.tokens) and rng.random() < 0.4:
            wanted = min(rng.randrange(12), spare, len(texts[sequence]) - work.end - 1)
            if wanted and (count := cache.room_for_draft(sequence, wanted)):
                right = rng.choice([count, rng.randrange(count)])
                draft = texts[sequence][work.end : work.end + right] + [9] * (count - right)
                work.saves.extend(cache.save_draft(sequence, 1 + count))
        tokens = sequence.tokens[: work.end] + draft
        copies = [list(table) for table in sequence.tables]
        return (work, copies, tokens, prefixes_of(sequence, tokens)), sequence.tables, right

    def finish(step):
        memory.run([own for own, _, _ in step])
        for (work, _, tokens, _), tables, right in step:
            if (sequence := work.sequence) in texts and work.end == len(sequence.tokens):
                if len(tokens) > work.end and tables is sequence.tables:
                    cache.commit(sequence, right, len(tokens) - work.end)
                sequence.tokens += texts[sequence][work.end : work.end + right + 1]
                if len(sequence.tokens) == len(texts[sequence]):
                    scheduler.remove(sequence)
                    del texts[sequence]

    while arrivals or texts:
        if arrivals and rng.random() < 0.3:
            arrivals -= 1
            arrive()
        if texts and rng.random() < 0.005:
            scheduler.remove(aborted := rng.choice(list(texts)))
            del texts[aborted]
        step = scheduler.schedule(rng.choice([None, None, Quota(rng.choice([2, 32]), 1)]))
        assert step or in_flight or not texts, "stuck"
        size = sum(work.end - work.start for work in step)
        assert len(step) <= most and size <= budget and all(w.start < w.end for w in step)
        assert len({work.sequence.adapter for work in step} - {None}) <= 1
        if step:
            in_flight.append([chunk(work, budget - size) for work in step])
        audit(scheduler)
        if in_flight and (len(in_flight) == depth or not step):
            finish(in_flight.popleft())
    scheduler.schedule()
    assert cache.usage == 0


def started(scheduler, tokens, **fields):
    scheduler.add(sequence := Sequence(list(tokens), **fields))
    scheduler.schedule()
    scheduler.remove(sequence)
    return sequence


def test_prefixes_are_reused_in_whole_blocks_short_of_the_last_token():
    scheduler = scheduler_of(blocks=20, max_sequences=4, step_tokens=500)
    assert [started(scheduler, range(n)).reused for n in (100, 100, 96, 97)] == [0, 96, 64, 96]
    assert started(scheduler, range(100), salt=b"other").reused == 0
    assert started(scheduler, range(100), reusable=40).reused == 32


def test_siblings_share_a_prompt_within_one_step():
    scheduler = scheduler_of(blocks=20, max_sequences=4, step_tokens=500)
    for _ in range(3):
        scheduler.add(Sequence(list(range(70))))
    assert [(start, end) for _, start, end, *_ in scheduler.schedule()] == [
        (0, 70),
        (64, 70),
        (64, 70),
    ]


def test_eviction_takes_the_tail_of_the_oldest_prefix():
    scheduler = scheduler_of(blocks=4, max_sequences=4, step_tokens=500)
    started(scheduler, range(97))
    started(scheduler, range(500, 533))
    assert started(scheduler, range(97)).reused == 64


def test_blocks_that_hold_nothing_are_used_before_untouched_ones():
    scheduler = scheduler_of(blocks=10**9, max_sequences=4, step_tokens=500, prefix_caching=False)
    for first in range(50):
        started(scheduler, range(first, first + 64))
    assert len(scheduler.cache.pool.holders) == 2


class Driver:
    """Runs a scheduler, and notes the step in which each sequence got its first token."""

    def __init__(self, quota=None, **sizes):
        self.scheduler = scheduler_of(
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
            for sequence, _, end, *_ in self.steps[-1]:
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


def test_narrow_clients_are_first_come_first_served_and_never_preempted_for_a_slot():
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
    assert (
        max(sum(end - start for _, start, end, *_ in step) for step in driver.steps) <= 1 + 2 * 32
    )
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
    assert [work[1:3] for [work] in driver.steps] == [(0, 35), (35, 65), (65, 100)]


def hybrid(**sizes):
    return Driver(**{"windows": (None, 64), "states": 8, "step_tokens": 200, **sizes})


def test_a_hybrids_next_turn_goes_on_from_the_prompts_end_or_from_along_the_output():
    driver = hybrid()
    [first] = driver.add(None, prompt=3000, new_tokens=700)
    driver.run()
    # As a template leaves it: without the prompt's last tokens and the reasoning, or whole.
    for kept, reused in ((2996, 2976), (3700, 3488)):
        assert started(driver.scheduler, first.tokens[:kept] + [1000] * 50).reused == reused


def test_a_hybrid_takes_a_snapshot_where_two_prompts_part():
    scheduler = hybrid(step_tokens=999).scheduler
    prompts = [list(range(330)) + [1000 + n] * 200 for n in range(3)]
    assert [started(scheduler, prompt).reused for prompt in prompts] == [0, 0, 320]


def test_a_hybrids_siblings_wait_a_step_for_their_prompts_snapshot():
    driver = hybrid()
    driver.add(None, prompt=150, outputs=3, new_tokens=1)
    driver.run()
    assert [[work[1:3] for work in step] for step in driver.steps] == [[(0, 150)], [(128, 150)] * 2]


def test_a_window_holds_its_own_blocks_and_no_more():
    driver = Driver(windows=(None, 64, 64), step_tokens=32)
    driver.add(None, prompt=3200)
    driver.run(100)
    assert driver.scheduler.cache.pool.capacity - driver.scheduler.cache.pool.free == 100 + 2 * 3
