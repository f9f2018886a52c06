"""A rank that dies or stops is named, and nothing is left running."""

import concurrent.futures
import os
import signal

import httpx
import pytest

from firstlight import LLM, FirstlightError
from firstlight.executor import messages
from firstlight.executor.watch import Watch
from tests.support.matrix import rest
from tests.support.runs import generate
from tests.support.servers import eventually, have_ended, ranks_of, serving

LONG = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True, "n": 200}


@pytest.mark.parametrize("busy", [True, rest(False)])
@pytest.mark.parametrize(
    ("flags", "blow", "words"),
    [
        ("-tp=2", signal.SIGKILL, "was killed by signal 9"),
        ("-pp=2", signal.SIGKILL, "was killed by signal 9"),
        ("-tp=2", signal.SIGSTOP, "no word from"),
    ],
)
def test_a_lost_rank_ends_the_server(tiny, flags, blow, words, busy):
    with (
        serving(tiny, flags, "--stall-timeout=2") as server,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        ranks = ranks_of(server.process.pid)
        if busy:
            reply = pool.submit(httpx.post, f"{server.url}/v1/completions", json=LONG, timeout=60)
            eventually(lambda: httpx.get(f"{server.url}/load").json()["server_load"])
        ranks[1].send_signal(blow)
        assert server.process.wait(30) == 1 and have_ended(ranks)
        told = [server.process.stderr.read()]
        if busy:
            assert reply.result().status_code == 503
            told.append(reply.result().text)
        assert all(
            words in text and "rank 1 on" in text and "Traceback" not in text for text in told
        )


def test_ranks_die_with_their_parent_even_if_they_are_stopped(tiny):
    with serving(tiny, "-tp=2", "-pp=2") as server:
        ranks = ranks_of(server.process.pid)
        ranks[0].suspend()
        server.process.kill()
        assert len(ranks) == 4 and eventually(lambda: have_ended(ranks))


def test_sigterm_to_every_process_still_drains(tiny):
    with serving(tiny, "-tp=2") as server, concurrent.futures.ThreadPoolExecutor() as pool:
        ranks = ranks_of(server.process.pid)
        reply = pool.submit(
            httpx.post, f"{server.url}/v1/completions", json=LONG | {"n": 16}, timeout=120
        )
        eventually(lambda: httpx.get(f"{server.url}/load").json()["server_load"])
        for process in (*ranks, server.process):
            process.terminate()
        assert reply.result().is_success and server.process.wait(30) == 0 and have_ended(ranks)


def test_llm_raises_and_keeps_raising(tiny):
    others = set(ranks_of(os.getpid()))
    llm = LLM(tiny, tensor_parallel_size=2)
    ranks = [rank for rank in ranks_of(os.getpid()) if rank not in others]
    ranks[0].kill()
    for _ in range(2):
        with pytest.raises(FirstlightError, match="rank 0 on"):
            generate(llm, "a")
    eventually(lambda: have_ended(ranks))


def test_one_long_step_is_not_a_stall(smollm2):
    llm = LLM(smollm2, tensor_parallel_size=2, stall_timeout=1.5)
    assert generate(llm, [5] * 2000, max_tokens=1).finished


@pytest.mark.parametrize(
    ("waiting", "code", "words"),
    [
        ([True, False, True], "rank-lost", "by rank 1 on a"),
        ([True, True, True], "link-failed", "ranks 0, 1 on a and rank 2 on b"),
    ],
)
def test_when_all_are_alive_and_none_moves_the_one_not_waiting_is_blamed(waiting, code, words):
    watch = Watch(["a", "a", "b"])

    def second(working):
        for rank, is_waiting in enumerate(waiting):
            watch.hear(rank, messages.Beat(7, is_waiting), False)
        return watch.tick(1, 5, working)

    assert not any(second([]) for _ in range(20)) and not any(second([0, 1, 2]) for _ in range(5))
    problem = second([0, 1, 2])
    assert problem.code == code and words in problem.found
