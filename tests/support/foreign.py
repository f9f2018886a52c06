"""Calls a function of `runs` on another build of the extension, in a process of its own.

Run as: python -m tests.support.foreign EXTENSION, with [name, arguments, options] as its input.
"""

import importlib.util
import json
import sys

spec = importlib.util.spec_from_file_location("firstlight._native", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from tests.support import runs  # noqa: E402

name, arguments, options = json.load(sys.stdin)
json.dump(getattr(runs, name)(*arguments, **options), sys.stdout, default=lambda x: x.tolist())
