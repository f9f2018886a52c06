"""The `firstlight` command."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence

from firstlight import __version__
from firstlight.errors import FirstlightError, refusal, show, suggestion

# Each is a module beside this one, with `usage()` and `run(words)`.
_COMMANDS = {
    "serve": "Serve a model over OpenAI's HTTP API",
    "chat": "Talk to a running server in the terminal",
}
REFUSED = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except FirstlightError as error:
        for problem in error.problems:
            print(f"error: {problem}\n", file=sys.stderr)
        return REFUSED
    except KeyboardInterrupt:
        return INTERRUPTED


def _dispatch(words: list[str]) -> int:
    name = words.pop(0) if words else "--help"
    if name in ("-v", "--version"):
        print(__version__)
        return 0
    if name in ("-h", "--help"):
        print("usage: firstlight COMMAND [--help]\n")
        print("\n".join(f"  {command:<8}{summary}" for command, summary in _COMMANDS.items()))
        return 0
    if name not in _COMMANDS:
        raise refusal(
            "unknown-command",
            "Firstlight has no such command",
            found=show(name),
            expected=" or ".join(_COMMANDS),
            fix=suggestion(name, _COMMANDS) + "To serve a model, run `firstlight serve MODEL`.",
        )
    command = importlib.import_module(f"firstlight.entrypoints.{name}")
    if "-h" in words or "--help" in words:
        print(command.usage())
        return 0
    return int(command.run(words))
