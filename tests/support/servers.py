"""Runs the real command."""

import contextlib
import re
import subprocess
import sys
from types import SimpleNamespace

COMMAND = [sys.executable, "-m", "firstlight"]


def firstlight(*words, **options):
    command = [*COMMAND, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


@contextlib.contextmanager
def serving(model, *flags, **options):
    command = [*COMMAND, "serve", str(model), "--port", "0", *map(str, flags)]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)
    try:
        log = ""
        for line in process.stderr:
            log += line
            if line.lstrip().startswith("-d "):
                break
        ready = re.search(r"Ready .* at (http://\S+)/v1\.", log)
        assert ready, log
        yield SimpleNamespace(url=ready[1], log=log, process=process)
    finally:
        process.terminate()
        _, later = process.communicate(timeout=60)
    assert "Traceback" not in later, later
