"""Clients on bare sockets, and what they cost a server in memory."""

import contextlib
import json
import socket
from pathlib import Path

from firstlight.hardware.cgroup import read_table


def connect(url):
    return socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=60)


def begin(url, route, body, declared=None):
    """Sends a request, or the start of one that is `declared` to be longer. Gives its socket."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    link = connect(url)
    head = f"POST {route} HTTP/1.1\r\nHost: a\r\nContent-Length: {declared or len(data)}\r\n\r\n"
    link.sendall(head.encode() + data)
    return link


def status_of(link):
    with link:
        return int(link.recv(12).split()[1])


def is_hung_up(link):
    with link, contextlib.suppress(ConnectionError):
        while link.recv(2**20):
            pass
    return True


@contextlib.contextmanager
def growth_within(process, most):
    """Asserts on the peak of its resident memory within the block."""
    folder = Path(f"/proc/{process.pid}")
    (folder / "clear_refs").write_text("5")
    before = read_table(folder / "status")["VmRSS"]
    yield
    grown = 1024 * (read_table(folder / "status")["VmHWM"] - before)
    assert grown <= most, f"{grown / 2**20:.0f} MiB"
