"""`firstlight as-vllm`"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from firstlight.errors import refusal, show

SHIM = Path(__file__).parent.parent / "shim"


def usage() -> str:
    return (
        "usage: firstlight as-vllm COMMAND...\n\n"
        "Runs a program for which `import vllm` and the `vllm` command are Firstlight.\n"
        "Firstlight must be installed for that program's Python."
    )


def run(words: Sequence[str]) -> int:
    command = list(words[words[:1] == ["--"] :])
    env = os.environ | {"FIRSTLIGHT_PYTHON": sys.executable}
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
            fix="Run it as `firstlight as-vllm python train.py`.",
        ) from None
