"""The command line."""

import shlex
import signal
import socket
import subprocess

import pytest

from firstlight.entrypoints.cli import main
from firstlight.entrypoints.flags import read_flags
from firstlight.settings import INERT_OPTIONS, OPTIONS, Settings, flag_name
from tests.support.servers import firstlight, serving


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("m --max-model-len 32k", "max_model_len", 32_000),
        ("m --max_model_len=1.5K", "max_model_len", 1536),
        ("m --max-model-len -1", "max_model_len", None),
        ("--gpu-memory .5 m", "gpu_memory_utilization", 0.5),
        ("--model m --kv-cache-memory 2G", "kv_cache_memory_bytes", 2**31),
        ("--no-enable-prefix-caching m", "enable_prefix_caching", False),
        ("m --enable-prefix-caching False", "enable_prefix_caching", False),
        ("--enable-prefix-caching m", "enable_prefix_caching", True),
        ("m --served-model-name a b --port 1", "served_model_name", ("a", "b")),
        ("m --dtype half", "dtype", "float16"),
        ("--trust-remote-code m", "ignored", ("trust_remote_code",)),
        ("m", "host", "127.0.0.1"),
    ],
)
def test_spellings(line, name, value):
    settings = Settings.read(read_flags(line.split(), OPTIONS | INERT_OPTIONS, "model"))
    assert (settings.model, getattr(settings, name)) == ("m", value)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("serve", ["No model"]),
        ("srve m", ["Did you mean serve?"]),
        ("serve m --max-modle-len 5 --port 99999", ["Did you mean --max-model-len?", "65,535"]),
        ("serve m --port", ["--port", "no value"]),
        ("serve m --gpu-memory-utilization 90", ["at most 1"]),
        ("serve m --gpu-memory-utilization nan", ["at most 1"]),
        ("serve m other", ["'other'"]),
        ("serve m -x 2", ["'-x'"]),
        ("serve ./nowhere --port 0", ["no such folder"]),
        ("chat --ur", ["--url"]),
    ],
)
def test_mistakes_are_explained(capsys, line, words):
    assert main(line.split()) == 2
    error = capsys.readouterr().err
    assert all(word in error for word in [*words, "found:", "expected:", "fix:"]), error


def test_help_lists_every_option(capsys):
    assert main(["serve", "--help"]) == 0
    text = capsys.readouterr().out
    assert all(flag_name(name) in text for name in OPTIONS | INERT_OPTIONS)


def test_a_busy_port_is_refused_before_loading(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = firstlight("serve", tiny, "--port", taken.getsockname()[1])
    assert (
        result.returncode == 2
        and "already in use" in result.stderr
        and "--port" in result.stderr.splitlines()[-1]
    )
    assert "It will start" not in result.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_the_printed_request_works_and_a_signal_ends_the_server(tiny, ending):
    with serving(tiny, "--max-model-len", 64) as server:
        assert server.log.index("It will start") < server.log.index("Ready")
        command = shlex.split(server.log[server.log.index("curl") :].replace("\\\n", ""))
        assert '"chat.completion"' in subprocess.check_output(
            [*command, "--noproxy", "*"], text=True
        )
        server.process.send_signal(ending)
        assert server.process.wait(30) in (128 + ending, -ending)


def test_chat_keeps_its_history_and_survives_a_full_context(smollm2):
    with serving(smollm2, "--max-model-len", 128) as server:
        lines = ["Say hi.", "word " * 200, "/clear", "Say bye."]
        result = firstlight("chat", "--url", server.url, input="\n".join(lines))
        quick = firstlight("chat", "--url", f"{server.url}/v1/", "-q", "Say hi.")
    assert result.returncode == 0 and "maximum context length" in result.stderr
    assert all(turn.strip() for turn in (result.stdout.split("\n> ")[i] for i in (1, 4)))
    assert quick.returncode == 0 and quick.stdout.strip()
    gone = firstlight("chat", "--url", server.url)
    assert gone.returncode == 2 and "No server answers" in gone.stderr
