"""`firstlight export`"""

from __future__ import annotations

import shlex
import signal
import sys
from collections.abc import Sequence

from firstlight.errors import counted, refusal, size_text
from firstlight.flags.parser import describe_flags, read_flags
from firstlight.offline.progress import progress_bar
from firstlight.planner.report import printable, row
from firstlight.settings import Settings, flag_name, values
from firstlight.settings.option import Option, read_options
from firstlight.settings.options import OPTIONS

_MB = 10**6
_OPTIONS = {
    "model": OPTIONS["model"],
    "output": Option(values.text, "A new or empty folder. Also -o."),
    "lora": Option(values.text, "A PEFT adapter to merge in: a folder or a Hub name."),
    "quantization": Option(values.choice("fp8", "int8", "int4"), "fp8, int8 or int4. Also -q."),
    **{name: OPTIONS[name] for name in ("revision", "download_dir", "hf_token")},
}


def usage() -> str:
    return (
        "usage: firstlight export MODEL [--lora ADAPTER] [--quantization KIND] --output DIR\n\n"
        "With neither option, it rewrites a checkpoint in its publisher's layout.\n\n"
        f"{describe_flags(_OPTIONS.items())}"
    )


def run(words: Sequence[str]) -> int:
    from firstlight.exporter.export import Export

    given = read_flags(words, _OPTIONS, "model", {"-o": "--output", "-q": "--quantization"})
    options = read_options(given, _OPTIONS, flag_name)
    if lacking := [name for name in ("model", "output") if name not in options]:
        what, fix = (
            "An export needs a model and a folder",
            "Run `firstlight export MODEL --output DIR`.",
        )
        raise refusal(
            "bad-option", what, found=f"no {' or '.join(lacking)}", expected="both", fix=fix
        )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output, lora, kind = (options.pop(name, None) for name in ("output", "lora", "quantization"))
    export = Export(Settings(**options), output, lora, kind)

    _say("model", options["model"])
    if merge := export.merge:
        changed, replaced = counted(len(merge), "tensor"), len(merge.replacements)
        _say("adapter", f"{merge.folder}: changes {changed}, and replaces {replaced}")
    _say("output", f"{export.output}: {size_text(export.size)} in {export.recipe.summary()}")
    for note in export.notes:
        _say("note", note)
    written = 0
    with progress_bar(export.size // _MB, True, verb="Writing", rate="MB/s") as advance:

        def count(size: int) -> None:
            nonlocal written
            whole, written = (written + size) // _MB - written // _MB, written + size
            advance(whole, whole)

        export.run(count)
    if errors := export.recipe.converter.errors:
        worst = max(errors, key=errors.__getitem__)
        _say("rounding", f"at worst {errors[worst]:.2%} of the weights' size, in {worst}")
    command = printable(f"firstlight serve {shlex.quote(str(export.output))}")
    print(f"The planner has checked it. To serve it:\n  {command}", file=sys.stderr)
    return 0


def _say(label: str, text: str) -> None:
    print(*row(label, text), sep="\n", file=sys.stderr, flush=True)
