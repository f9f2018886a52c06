"""`firstlight as-vllm`"""

from __future__ import annotations

import json
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from firstlight.errors import refusal, show
from firstlight.flags.parser import OPTIONS_VARIABLE, read_engine_flags
from firstlight.settings import Settings, flag_name

SHIM = Path(__file__).parent.parent / "shim"


def usage() -> str:
    return (
        "usage: firstlight as-vllm [serve's options --] COMMAND...\n\n"
        "Runs a program for which `import vllm` and the `vllm` command are Firstlight.\n"
        "Firstlight must be installed for that program's Python. The options are defaults for\n"
        "its engines, where it gives no value or auto."
    )


def run(words: Sequence[str]) -> int:
    command, env = list(words), os.environ | {"FIRSTLIGHT_PYTHON": sys.executable}
    if command and command[0].startswith("-") and "--" in command:
        given = read_engine_flags(command[: command.index("--")])
        Settings.read({"model": "any"} | given, flag_name)
        env[OPTIONS_VARIABLE] = json.dumps(given, default=str)
        command = command[command.index("--") + 1 :]
    for name, first in (("PYTHONPATH", SHIM), ("PATH", SHIM / "bin")):
        env[name] = os.pathsep.join(filter(None, [str(first), env.get(name)]))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the program would inherit it
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, env)
    except (IndexError, OSError, ValueError) as error:
        reason = getattr(error, "strerror", None)
        raise refusal(
            "unknown-command",
            "as-vllm has no program to run",
            found=f"{show(command[0])}: {reason.lower()}" if reason else "none",
            expected="a command",
            fix="Run it as `firstlight as-vllm python train.py`. Any options end with --.",
        ) from None
