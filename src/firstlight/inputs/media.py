"""The bytes behind an image's URL, as far as the server's owner allows."""

from __future__ import annotations

import binascii
import contextlib
import http.client
import io
import ipaddress
import os
import socket
import ssl
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult, quote, unquote, unquote_to_bytes, urljoin, urlsplit

from firstlight import __version__
from firstlight.checkpoint.config import regular_size
from firstlight.errors import RequestError, bad_field, listing, show, size_text
from firstlight.inputs import allowance

MAX_BYTES = 32 * 2**20
FETCH_SECONDS = 15.0
_MOST_REDIRECTS = 5
_PIECE_BYTES = 2**16
_REDIRECTS = (301, 302, 303, 307, 308)
# An address in these stands for the IPv4 address in its last 32 bits.
_CARRIERS = [ipaddress.ip_network(net) for net in ("::/96", "::ffff:0:0/96", "64:ff9b::/96")]
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_AS_DATA = "Send the image as a data: URL"


def _refused(found: str, expected: str, fix: str = "") -> RequestError:
    fix = (
        f"{_AS_DATA}, or {fix}."
        if fix
        else f"Check the URL. Or {_AS_DATA[0].lower()}{_AS_DATA[1:]}."
    )
    return bad_field("image_url", found=found, expected=expected, fix=fix)


def _within_limit(size: int) -> None:
    if size > MAX_BYTES:
        raise _refused("a larger file", f"at most {size_text(MAX_BYTES)}")


def _read_all(read: Callable[[int], bytes]) -> bytes:
    """The request pays for each piece as it comes."""
    content = io.BytesIO()
    while piece := read(_PIECE_BYTES):
        _within_limit(content.tell() + len(piece))
        allowance.current().keep(len(piece), "its image files")
        content.write(piece)
    return content.getvalue()


def _decoded(url: str) -> bytes:
    with allowance.current().working(4 * len(url), "a data: URL"):
        head, _, data = url.partition(",")
        content = unquote_to_bytes(data)
        if head.lower().endswith(";base64"):
            content = binascii.a2b_base64(content.translate(_URL_SAFE) + b"==")
        allowance.current().keep(len(content), "its image files")
        return content


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        if any(address in carrier for carrier in _CARRIERS):
            address = ipaddress.IPv4Address(address.packed[-4:])
        elif address.packed[0] >> 5 != 1 or address.sixtofour:  # only 2000::/3 is routed
            return False
    return address.is_global and not address.is_multicast


class Media:
    def __init__(self, folder: str | None, domains: Sequence[str]) -> None:
        self._folder = Path(os.path.realpath(os.path.expanduser(folder))) if folder else None
        self._domains = [domain.lower().strip("[].") for domain in domains]

    def read(self, url: str) -> bytes:
        try:
            if url[:5].lower() == "data:":
                return _decoded(url)
            parts = urlsplit(url)
            return self._read_file(parts) if parts.scheme == "file" else self._fetch(url)
        except RequestError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            raise _refused(f"{show(url, 80)} ({reason})", "a URL that can be read") from None

    def _read_file(self, parts: SplitResult) -> bytes:
        # Links are followed first, and nothing is said of whether a file outside exists.
        path = Path(os.path.realpath(unquote(parts.path)))
        if not (
            self._folder and parts.netloc in ("", "localhost") and path.is_relative_to(self._folder)
        ):
            fix = "start the server with --allowed-local-media-path FOLDER"
            raise _refused(show(parts.geturl()), "a file within the allowed folder", fix)
        _within_limit(regular_size(path))
        with path.open("rb") as file:
            return _read_all(file.read)

    def _fetch(self, url: str) -> bytes:
        allowance.current().on_wait()
        deadline = time.monotonic() + FETCH_SECONDS
        for _ in range(1 + _MOST_REDIRECTS):
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname:
                raise _refused(show(url, 80), "a data:, file:, http: or https: URL")
            try:
                answer = self._get(parts, deadline)
            except (OSError, http.client.HTTPException):
                if time.monotonic() < deadline:
                    raise
            if time.monotonic() >= deadline:
                raise _refused(
                    f"{show(url, 80)}, which is slow", f"an answer in {FETCH_SECONDS:g} s"
                )
            if isinstance(answer, bytes):
                return answer
            url = urljoin(url, answer)
        raise _refused("a longer chain of redirects", f"at most {_MOST_REDIRECTS}")

    def _addresses(self, host: str, port: int) -> list[str]:
        fix = "start the server with that host in --allowed-media-domains"
        if self._domains and host.rstrip(".") not in self._domains:
            raise _refused(f"the host {show(host)}", listing(self._domains), fix)
        found = [
            str(info[4][0]) for info in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        ]
        if not (self._domains or all(map(is_public, found))):
            raise _refused(f"the host {show(host)}, which is not public", "a public one", fix)
        return found

    def _get(self, parts: SplitResult, deadline: float) -> bytes | str:
        """The body, or where a redirect points."""
        host, is_secure = parts.hostname or "", parts.scheme == "https"
        port = parts.port or (443 if is_secure else 80)
        # It connects to the very address that was checked: the name could resolve anew to another.
        with (
            _connect(self._addresses(host, port), port, deadline) as plain,
            plain.dup() as twin,
            allowance.current().interrupting(partial(_hang_up, twin)),
        ):
            # A socket's own timeout begins again with every byte that a slow server sends.
            timer = threading.Timer(deadline - time.monotonic(), _hang_up, [twin])
            timer.start()
            connection = http.client.HTTPConnection(host, port)
            connection.default_port = 443 if is_secure else 80
            try:
                connection.sock = plain
                if is_secure:
                    connection.sock = ssl.create_default_context().wrap_socket(
                        plain, server_hostname=host
                    )
                target = (parts.path or "/") + f"?{parts.query}" * bool(parts.query)
                headers = {"User-Agent": f"firstlight/{__version__}", "Accept": "image/*"}
                connection.request("GET", quote(target, safe="%/?:@!$&'()*+,;="), headers=headers)
                with connection.getresponse() as response:
                    if response.status in _REDIRECTS and (place := response.getheader("Location")):
                        return place
                    if response.status != 200:
                        raise _refused(f"status {response.status} from {show(host)}", "200")
                    _within_limit(response.length or 0)
                    return _read_all(response.read)
            finally:
                timer.cancel()
                connection.close()


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    for tried, address in enumerate(addresses):
        left = max(deadline - time.monotonic(), 1e-3)
        try:
            link = socket.create_connection((address, port), left / (len(addresses) - tried))
        except OSError:
            if tried + 1 == len(addresses):
                raise
        else:
            link.settimeout(left)
            return link
    raise OSError("no address")


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)
