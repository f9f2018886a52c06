"""HTTP on bare sockets, since a heavier client would take the server's processor time."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import io
import json
import re
from collections.abc import AsyncIterator
from typing import Any

from PIL import Image

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_HANG_SECONDS = 1800
_PIECE_BYTES = 2**20


def about_an_image(url: str) -> dict[str, Any]:
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 4}


def data_url(image: Image.Image, **options: Any) -> str:
    image.save(file := io.BytesIO(), "PNG", **options)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    @contextlib.asynccontextmanager
    async def opened(
        self, route: str, body: Any = None, missing: int = 0
    ) -> AsyncIterator[asyncio.StreamReader]:
        """Sends a request. It declares `missing` more bytes than it sends."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode() * (body is not None)
        head = f"{'GET' if body is None else 'POST'} {route} HTTP/1.1\r\nHost: localhost\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        try:
            writer.write(f"{head}Content-Length: {len(data) + missing}\r\n\r\n".encode())
            for start in range(0, len(data), _PIECE_BYTES):
                writer.write(data[start : start + _PIECE_BYTES])
                await writer.drain()
            yield reader
        finally:
            writer.close()

    async def send(self, route: str, body: Any = None, missing: int = 0) -> tuple[int, bytes]:
        async with self.opened(route, body, missing) as reader:
            return await asyncio.wait_for(answer(reader), _HANG_SECONDS)

    async def metric(self, name: str) -> float:
        text = (await self.send("/metrics"))[1].decode()
        return float(re.findall(rf"(?m)^{name}(?:\{{.*\}})? (\S+)$", text)[0])


async def answer(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"content-length: (\d+)", head):
        return int(head.split()[1]), await reader.readexactly(int(length[1]))
    chunks = []
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    return int(head.split()[1]), b"".join(chunks)
