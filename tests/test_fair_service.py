"""One client cannot hold up the others, its work ends when it leaves, and the log says so."""

import http.server
import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from firstlight import LLM, SamplingParams
from firstlight.engine import engine as engine_module
from firstlight.engine.pace import Pace
from firstlight.request.request import make_request
from firstlight.server import log
from firstlight.server.openai.completions import CompletionReply
from tests.support.runs import random_tokens
from tests.support.servers import eventually, serving, serving_here
from tests.support.sockets import begin, connect, is_hung_up, status_of
from tests.support.vision import asking, file_of, image, part

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 1000, "ignore_eos": True}


def post(url, route=TEXT, **body):
    return httpx.post(url + route, json=body, timeout=120)


class Stepped:
    """An engine on a slow machine, whose clock counts tokens. Steps can be held, and are kept."""

    def __init__(self, model, monkeypatch, seconds_a_token=0.0, **options):
        self.engine, self.steps, self.now = LLM(model, **options).llm_engine.core, [], 1.0
        self.turns = threading.Semaphore(10**9)
        step = self.engine.runner.step
        monkeypatch.setattr(engine_module, "time", self)

        def counted(chunks):
            self.turns.acquire(timeout=60)
            self.steps.append([(chunk.token_ids[0], len(chunk.token_ids)) for chunk in chunks])
            self.now += seconds_a_token * sum(len(chunk.token_ids) for chunk in chunks)
            return step(chunks)

        self.engine.runner.step = counted

    def monotonic(self):
        return self.now

    def hold(self, steps):
        self.turns = threading.Semaphore(steps)

    def go(self):
        self.turns.release(10**6)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_is_written_off_the_event_loop(llm, monkeypatch, stream):
    threads, top = [], CompletionReply._top

    def noted(*arguments):
        threads.append(threading.current_thread().name)
        return top(*arguments)

    monkeypatch.setattr(CompletionReply, "_top", noted)
    with serving_here(llm.llm_engine.core) as url:
        asked = {"n": 8, "echo": True, "logprobs": 20, "max_tokens": 1, "stream": stream}
        assert post(url, prompt=random_tokens(200), **asked).is_success
    assert len(threads) == 8 * 200 and all(name.startswith("writing") for name in threads)


def test_parameters_are_checked_once_for_all_prompts_and_off_the_event_loop(llm, monkeypatch):
    threads, clone = [], SamplingParams.clone

    def noted(params):
        threads.append(threading.current_thread().name)
        return clone(params)

    monkeypatch.setattr(SamplingParams, "clone", noted)
    with serving_here(llm.llm_engine.core) as url:
        reply = post(url, prompt=["a"] * 1000, stop_token_ids=[7] * 2000, max_tokens=1)
    assert len(reply.json()["choices"]) == 1000 and [t[:10] for t in threads] == ["large text"]


def test_a_wide_request_stays_within_the_queue_and_gives_way(tiny, monkeypatch):
    slow = Stepped(tiny, monkeypatch, max_model_len=64)
    scheduler, waiting, schedule = slow.engine.scheduler, [], slow.engine.scheduler.schedule
    scheduler.schedule = lambda quota: waiting.append(len(scheduler.waiting)) or schedule(quota)
    with serving_here(slow.engine) as url, ThreadPoolExecutor() as pool:
        slow.hold(2)
        wide = pool.submit(post, url, prompt=[[5]] * 8, n=1024, max_tokens=6, ignore_eos=True)
        eventually(lambda: len(waiting) == 3)
        short = pool.submit(post, url, prompt=[9, 9], max_tokens=1)
        eventually(lambda: httpx.get(f"{url}/load").json()["server_load"] == 8193)
        slow.go()
        assert short.result().is_success and len(wide.result().json()["choices"]) == 8192
    assert next(i for i, step in enumerate(slow.steps) if (9, 2) in step) == 3
    assert max(waiting) <= 4096


def test_the_queues_limit_counts_the_outputs_that_a_request_brings(tiny, monkeypatch):
    slow = Stepped(tiny, monkeypatch, max_num_seqs=2, max_queued_requests=6)
    with serving_here(slow.engine) as url:
        assert "--max-queued-requests" in post(url, prompt="a", n=9).json()["error"]["message"]
        slow.hold(0)
        first = begin(url, TEXT, {"prompt": "a", "n": 5})
        eventually(lambda: len(slow.engine.scheduler.running) == 2)
        assert post(url, prompt="a", n=4).status_code == 429
        second = begin(url, TEXT, {"prompt": ["a"] * 50, "n": 3})
        eventually(lambda: httpx.get(f"{url}/load").json()["server_load"] == 155)
        assert post(url, prompt="a").status_code == 429
        slow.go()
        assert status_of(first) == status_of(second) == 200


def test_wide_requests_leave_the_last_places_to_others(tiny, monkeypatch):
    slow = Stepped(tiny, monkeypatch, max_num_seqs=2, max_queued_requests=32)
    with serving_here(slow.engine) as url, ThreadPoolExecutor(9) as pool:
        slow.hold(0)
        wide = [pool.submit(post, url, prompt=["a"] * 9, n=8, max_tokens=1) for _ in range(8)]
        eventually(lambda: sum(reply.done() for reply in wide) == 5)
        short = pool.submit(post, url, prompt="a")
        eventually(lambda: url.server.background.unfinished == 3 * 72 + 1)
        slow.go()
        assert sorted(reply.result().status_code for reply in wide) == [200] * 3 + [429] * 5
        assert short.result().is_success


@pytest.mark.parametrize(
    ("seconds_a_token", "longest"), [(1 / 80, 41), (1 / 280, 97), (1 / 50_000, 901)]
)
def test_steps_are_as_short_as_the_machine_needs_for_a_stream_to_flow(
    tiny, monkeypatch, seconds_a_token, longest
):
    slow = Stepped(tiny, monkeypatch, seconds_a_token, speculation=False)
    with serving_here(slow.engine) as url:
        post(url, prompt=random_tokens(200), max_tokens=1)
        slow.hold(2)
        with begin(url, TEXT, ENDLESS | {"stream": True}):
            eventually(lambda: slow.engine.stats.generation_tokens == 3)
            first, long = len(slow.steps), begin(url, TEXT, {"prompt": random_tokens(900, 1)})
            eventually(lambda: httpx.get(f"{url}/load").json()["server_load"] == 2)
            slow.go()
            assert status_of(long) == 200
    sizes = [sum(count for _, count in step) for step in slow.steps[first:]]
    assert longest - 13 <= max(sizes) <= longest


def test_a_fetch_ends_when_its_client_leaves_and_delays_nobody(seeing):
    begun, ended, data = [], [], file_of(image(8, 8))

    class Slow(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/quick":
                return self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + data)
            begun.append(self.path)
            return ended.append(self.connection.recv(1))

    web = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Slow)
    web.socket.listen(64)
    threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
    llm = LLM(seeing("qwen3_vl"), max_model_len=200, allowed_media_domains=["127.0.0.1"])

    def body(path):
        return {
            "messages": asking(part(f"http://127.0.0.1:{web.server_port}{path}")),
            "max_tokens": 1,
        }

    with pytest.MonkeyPatch.context() as patch, serving_here(llm.llm_engine.core) as url, web:
        patch.setattr("firstlight.inputs.media.FETCH_SECONDS", 600)
        links = [begin(url, CHAT, body("/slow")) for _ in range(24)]
        eventually(lambda: len(begun) == 24)
        assert post(url, CHAT, **body("/quick")).is_success and not ended
        for link in links:
            link.close()
        eventually(lambda: len(ended) == 24 and not url.server.visits.memory.used)
        web.shutdown()


def test_clients_that_stall_are_hung_up_on(tiny, caplog):
    engine = LLM(tiny, read_timeout=0.3).llm_engine.core
    with serving_here(engine) as url:
        silent, heading = connect(url), connect(url)
        heading.sendall(b"POST /v1/completions HTTP/1.1\r\nHo")
        assert status_of(begin(url, TEXT, b'{"prompt"', declared=99)) == 408
        assert is_hung_up(silent) and is_hung_up(heading)
        deaf = begin(url, TEXT, ENDLESS | {"stream": True, "n": 256, "logprobs": 20})
        eventually(lambda: "read none of its answer" in caplog.text)
        eventually(lambda: not (engine.busy or url.server.visits.memory.used))
        assert engine.stats.generation_tokens < 256 * 1000 and is_hung_up(deaf)
        assert post(url, **ENDLESS, n=16).is_success  # waiting for the engine is no stall


def test_idle_connections_make_way_and_busy_ones_are_counted(tiny, monkeypatch):
    slow = Stepped(tiny, monkeypatch, request_memory_bytes="16M")
    most = slow.engine.startup.plan.requests.connections
    with serving_here(slow.engine) as url:
        idle = [connect(url) for _ in range(most)]
        assert httpx.get(f"{url}/health").is_success and status_of(idle[0]) == 503
        slow.hold(0)
        busy = []
        for count in range(1, most + 1):
            busy.append(begin(url, TEXT, {"prompt": "a", "max_tokens": 1}))
            eventually(lambda count=count: url.server.background.unfinished == count)
        assert status_of(connect(url)) == 503
        slow.go()
        assert {status_of(link) for link in busy} == {200} and all(map(is_hung_up, idle[1:]))


def test_the_end_of_the_shutdown_timeout_is_an_error_in_openais_shape_and_all_is_logged(tiny):
    wide = ENDLESS | {"n": 1024}
    with serving(tiny, "--shutdown-timeout", 0) as server, ThreadPoolExecutor() as pool:
        refused = httpx.post(
            server.url + TEXT, json={"n": "\x1b"}, headers={"X-Request-Id": "mine"}
        )
        upload, plain = begin(server.url, TEXT, b"{", 99), pool.submit(post, server.url, **wide)
        with httpx.stream("POST", server.url + TEXT, json=wide | {"stream": True}) as stream:
            eventually(lambda: httpx.get(f"{server.url}/load").json()["server_load"] == 2048)
            server.process.send_signal(signal.SIGTERM)
            *_, error, done = filter(None, stream.iter_lines())
        assert json.loads(error[6:]) == plain.result().json() and done == "data: [DONE]"
        assert plain.result().json()["error"]["code"] == status_of(upload) == 503
        assert server.process.wait(30) == 0
        lines = server.process.stderr.read().strip().splitlines()
    assert all(re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+ [A-Z]+ ", line) for line in lines), (
        lines
    )
    assert (
        "400 for POST" in lines[0] and f"id mine: {refused.json()['error']['message']}" in lines[0]
    )
    assert sum("[shutting-down]" in line for line in lines) == 3
    assert "3 requests in flight" in "".join(lines) and "failed: 4 requests" in lines[-1]


def test_a_log_that_nobody_reads_stops_no_request(tiny):
    with serving(tiny) as server, httpx.Client(base_url=server.url) as http:
        assert all(http.get("/" + "x" * 200).status_code == 404 for _ in range(700))


def test_a_busy_server_logs_its_throughput_and_an_idle_one_nothing(llm, monkeypatch, caplog):
    monkeypatch.setattr(log, "STATS_SECONDS", 0.01)
    with caplog.at_level("INFO", "firstlight"), serving_here(llm.llm_engine.core) as url:
        assert all(httpx.get(f"{url}/health") for _ in range(9)) and not caplog.messages
        post(url, prompt="a", n=32, max_tokens=100, ignore_eos=True)
        assert re.search(r"[1-9][\d,.]* output tokens/s; 32 running, 0 waiting; cache", caplog.text)


def test_a_crash_in_a_route_is_a_500_in_openais_shape(llm, monkeypatch):
    monkeypatch.setattr(CompletionReply, "__init__", lambda *_: 1 / 0)
    with serving_here(llm.llm_engine.core) as url:
        assert "ZeroDivisionError" in post(url, prompt="a").json()["error"]["message"]


@pytest.mark.parametrize(
    ("rate", "shared", "alone"), [(20, 32, 96), (100, 50, 192), (300, 96, 576), (2000, 288, 3936)]
)
def test_steps_follow_the_machines_speed(rate, shared, alone):
    pace = Pace()
    pace.observe(rate, 1.0)
    assert [pace.quota(decoding, 0).tokens for decoding in (1, 0)] == [shared, alone]


@pytest.mark.parametrize(("widths", "longest"), [([1], 50), ([40, 40], 50), ([1] * 5, 192)])
def test_only_a_queue_of_narrow_requests_lengthens_steps(tiny, monkeypatch, widths, longest):
    slow = Stepped(tiny, monkeypatch, 0.01, enable_prefix_caching=False)
    engine = slow.engine

    def add(length, **params):
        params = SamplingParams(ignore_eos=True, **params)
        engine.add(make_request(engine.startup, random_tokens(length), params), client=object())

    engine.pace = Pace()
    engine.pace.observe(101, 1.0)
    add(1, max_tokens=100)
    engine.step()
    for width in widths:
        add(300, n=width, max_tokens=1)
    for _ in range(4):
        engine.step()
    assert max(count for step in slow.steps for _, count in step) == longest
