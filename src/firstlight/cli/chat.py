"""`firstlight chat`"""

from __future__ import annotations

import contextlib
import http.client
import json
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from typing import IO, Any

from firstlight.errors import FirstlightError, refusal, show
from firstlight.flags.parser import describe_flags, read_flags
from firstlight.settings import Settings, flag_name, values
from firstlight.settings.option import Option, read_options

_DEFAULT_URL = f"http://{Settings.host}:{Settings.port}/v1"
_OPTIONS = {
    "url": Option(values.text, f"The server's address. Default: {_DEFAULT_URL}"),
    "model_name": Option(values.text, "The model to ask. Default: the server's first."),
    "api_key": Option(values.text, "Sent as a bearer token."),
    "system_prompt": Option(values.text, "A system message to begin with."),
    "quick": Option(values.text, "Send this one message, print the answer and exit. Also -q."),
}


def usage() -> str:
    return f"usage: firstlight chat [options]\n\n{describe_flags(_OPTIONS.items())}"


class _Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/")
        if self._url.count("/") == 2:
            self._url += "/v1"
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        # The user named the server, not a proxy.
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def first_model(self) -> str:
        with self._open("models") as reply:
            return str(json.load(reply)["data"][0]["id"])

    def answer(self, model: str, messages: list[dict[str, str]]) -> Iterator[str]:
        body = {"model": model, "messages": messages, "stream": True}
        with self._open("chat/completions", body) as reply:
            for line in reply:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line[5:])
                    if "error" in event:
                        raise _declined(event["error"]["message"])
                    yield "".join(c["delta"].get("content") or "" for c in event["choices"])
            raise ConnectionError("the answer was cut off")

    @contextlib.contextmanager
    def _open(self, route: str, body: Any = None) -> Iterator[IO[bytes]]:
        data = None if body is None else json.dumps(body).encode()
        try:
            try:
                request = urllib.request.Request(f"{self._url}/{route}", data, self._headers)
                with self._opener.open(request) as reply:
                    yield reply
            except urllib.error.HTTPError as error:
                raise _declined(json.load(error)["error"]["message"]) from None
        except FirstlightError:
            raise
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
            raise refusal(
                "no-server",
                f"No server answers at {show(self._url)}",
                found=str(getattr(error, "reason", error))[:200],
                expected="an OpenAI-compatible server",
                fix="Start one with `firstlight serve MODEL`, or correct --url.",
            ) from None


def _declined(message: str) -> FirstlightError:
    what, fix = "The server declined the request", "If the context is full, type /clear."
    return refusal("request-declined", what, found=message, expected="an answer", fix=fix)


def _take_turn(client: _Client, model: str, messages: list[dict[str, str]], text: str) -> None:
    """The history grows only if there was an answer."""
    question = {"role": "user", "content": text}
    answer = ""
    try:
        for piece in client.answer(model, [*messages, question]):
            answer += piece
            print(piece, end="", flush=True)
    finally:
        if answer:
            print()
            messages += [question, {"role": "assistant", "content": answer}]


def run(words: Sequence[str]) -> int:
    given = read_options(read_flags(words, _OPTIONS, short={"-q": "--quick"}), _OPTIONS, flag_name)
    client = _Client(given.get("url", _DEFAULT_URL), given.get("api_key"))
    model = given.get("model_name") or client.first_model()
    system = given.get("system_prompt")
    opening = [{"role": "system", "content": system}] if system else []
    if "quick" in given:
        _take_turn(client, model, opening, given["quick"])
        return 0

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() its history and line editing)
    print(f"Talking to {model}. /clear starts again, Ctrl-C cuts an answer short, Ctrl-D quits.")
    messages = list(opening)
    while True:
        try:
            text = input("\n> ").strip()
        except EOFError:
            print()
            return 0
        try:
            if text == "/clear":
                messages = list(opening)
            elif text:
                _take_turn(client, model, messages, text)
        except KeyboardInterrupt:
            pass
        except FirstlightError as error:
            print(f"error: {error}", file=sys.stderr)
