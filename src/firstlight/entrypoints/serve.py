"""`firstlight serve`"""

from __future__ import annotations

import errno
import json
import os
import shlex
import socket
import sys
import textwrap
import time
from collections.abc import Sequence

from firstlight.engine.engine import Engine
from firstlight.engine.startup import Startup, prepare
from firstlight.entrypoints.flags import describe_flags, read_flags
from firstlight.errors import refusal, show
from firstlight.planner.report import describe
from firstlight.settings import INERT_OPTIONS, OPTIONS, Settings, flag_name
from firstlight.worker import Worker


def usage() -> str:
    inert = "Accepted for vLLM's sake, with no effect: " + ", ".join(map(flag_name, INERT_OPTIONS))
    return (
        "usage: firstlight serve MODEL [options]\n\n"
        f"{describe_flags(OPTIONS.items(), Settings())}\n\n"
        f"{textwrap.fill(inert, 80, break_on_hyphens=False)}"
    )


def run(words: Sequence[str]) -> int:
    started = time.perf_counter()
    # NumPy would start a thread for each core, which spin beside ours and are never used.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    given = read_flags(words, OPTIONS | INERT_OPTIONS, "model", short={"-q": "--quantization"})
    settings = Settings.read(given, flag_name)
    listener = _reserve_port(settings.host, settings.port)
    startup = prepare(settings)
    print(describe(startup.plan), file=sys.stderr, flush=True)
    engine = Engine(startup, Worker(startup.plan))

    from firstlight.entrypoints.openai.server import serve

    def announce() -> None:
        print(
            _welcome(startup, listener, time.perf_counter() - started), file=sys.stderr, flush=True
        )

    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return serve(engine, listener, announce)


def _reserve_port(host: str, port: int) -> socket.socket:
    """Binds without listening, so that clients are refused, not kept waiting, until it is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        # On, to take over a port that has just closed; then off, so that nobody takes it from us.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)
    except (OSError, UnicodeError) as error:
        fixes = {
            errno.EADDRINUSE: "Stop the program that has it, or choose another with --port.",
            errno.EACCES: "Choose a --port above 1023.",
        }
        raise refusal(
            "port-unavailable",
            f"Cannot listen on {show(host)}, port {port}",
            found=str(getattr(error, "strerror", error)).lower(),
            expected="a free port on an address of this machine",
            fix=fixes.get(getattr(error, "errno", 0), "Correct --host. 0.0.0.0 is every address."),
        ) from None
    return listener


def _welcome(startup: Startup, listener: socket.socket, seconds: float) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    if startup.chat_template.exists:
        route, body = (
            "chat/completions",
            json.dumps({"messages": [{"role": "user", "content": "Hello!"}]}),
        )
    else:
        route, body = "completions", json.dumps({"prompt": "Once upon a time"})
    return (
        f"\nReady in {seconds:.2f} s at {url}. Try:\n\n"
        f"  curl {shlex.quote(f'{url}/{route}')} \\\n"
        "    -H 'Content-Type: application/json' \\\n"
        f"    -d {shlex.quote(body)}\n"
    )
