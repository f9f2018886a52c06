"""What a grammar may cost, and the refusal of one that cannot be used."""

from __future__ import annotations

import graphlib
import re
from contextlib import suppress

from firstlight.errors import Problem, RequestError

# Of processor time and of memory, a quarter of which is stack.
MAX_COMPILE_SECONDS, MAX_COMPILE_BYTES = 2, 128 * 2**20
# llguidance's own limits stay at their defaults, but for this one. A row has four items for each
# optional property that could come next.
MAX_ITEMS_IN_ROW = 4096
# One character can cost the square of their number, before llguidance looks at its fuel.
MAX_OPTIONAL_PARTS = 4096

LARK_STRING = r'"(?:[^"\\\n]|\\.)*"'
LARK_COMMENT = r"(?://|\#).*"
LARK_PATTERN = r"/(?:[^/\\\n]|\\.)+/"
_OPTIONAL = re.compile(r"\\.|\(\?|(?=([?*]|\{\s*0*\s*[,}]|[(|]\s*[|)]))")
_DEFINITION = re.compile(r"^[ \t]*[?!]?([\w-]+)[^\n:]{0,80}:", re.MULTILINE)


def invalid(found: str, expected: str = "a schema or grammar that can be enforced") -> RequestError:
    fix = "Correct or simplify it."
    return RequestError(
        Problem("bad-grammar", "The output cannot be constrained", found, expected, fix),
        "structured_outputs",
    )


def _optional_parts(pattern: str) -> int:
    return sum(map(bool, _OPTIONAL.findall(pattern)))


def _check(count: int, where: str) -> None:
    if count > MAX_OPTIONAL_PARTS:
        raise invalid(f"{count:,} optional parts in {where}", f"at most {MAX_OPTIONAL_PARTS:,}")


def check_pattern(pattern: str) -> None:
    _check(_optional_parts(pattern), "one pattern")


def check_lark(text: str) -> None:
    """A terminal counts with those that it names, as llguidance makes them all one pattern."""

    def marks(found: re.Match[str]) -> str:
        return " . " + "?" * (_optional_parts(found[1] or "") + (found[0] in ('""', "[")))

    skeleton = re.sub(rf"{LARK_STRING}|{LARK_COMMENT}|({LARK_PATTERN})|\[", marks, text)
    _, *parts = _DEFINITION.split(skeleton)
    bodies = dict(zip(parts[::2], parts[1::2], strict=True))
    uses = {n: re.findall(r"[\w-]+", body) if n.isupper() else [] for n, body in bodies.items()}
    counts: dict[str, int] = {}
    with suppress(graphlib.CycleError):  # llguidance refuses it
        for name in graphlib.TopologicalSorter(uses).static_order():
            named = sum(counts[other] for other in uses.get(name, ()))
            counts[name] = _optional_parts(bodies.get(name, "")) + named
            _check(counts[name], "one rule")
