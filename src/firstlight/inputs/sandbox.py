"""Jinja in the dialect that transformers gives its templates, with limits on time and size."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

MAX_TEMPLATE_CHARACTERS = 2**18
MAX_OUTPUT_CHARACTERS = 2**26
# Of this thread's processor time: a base, and more for each message.
_SECONDS, _SECONDS_A_MESSAGE = 0.4, 0.002
_MAX_NUMBER_BITS = 4096

_deadline: ContextVar[float] = ContextVar("deadline", default=0.0)


def _fail(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        _fail("it ran for too long")


def _check_size(size: int) -> None:
    if size > MAX_OUTPUT_CHARACTERS:
        _fail(f"it made more than {MAX_OUTPUT_CHARACTERS:,} characters")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _bounded(value: Any) -> Any:
    _check_size(len(value) if isinstance(value, Sized) else 0)
    return value


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Generation(jinja2.ext.Extension):
    """{% generation %} marks what the assistant wrote, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for sequence, times in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(times, int):
                    _check_size(len(sequence) * times)
        if operator != "+" and isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else (left | right).bit_length()
            if bits > _MAX_NUMBER_BITS:
                _fail("it made too large a number")
        return _bounded(super().call_binop(context, operator, left, right))

    def call(self, context: Any, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        _check_time()
        return _bounded(super().call(context, callee, *arguments, **keywords))


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class Sandboxed:
    def __init__(self, source: str) -> None:
        if len(source) > MAX_TEMPLATE_CHARACTERS:
            _fail(f"more than {MAX_TEMPLATE_CHARACTERS:,} characters")
        environment = _Environment(
            trim_blocks=True,
            lstrip_blocks=True,
            optimized=False,
            extensions=[_Generation, jinja2.ext.loopcontrols],
        )
        environment.filters |= {"tojson": _tojson, "_timed": _timed, "_bounded": _bounded}
        environment.globals["raise_exception"] = _fail
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        tree = environment.parse(source)
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = _through("_timed", loop.iter)
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _through("_bounded", assignment.node)
        tree.set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, context: Mapping[str, Any]) -> str:
        allowed = _SECONDS + _SECONDS_A_MESSAGE * len(context["messages"])
        _deadline.set(time.thread_time() + allowed)
        pieces, size = [], 0
        for piece in self._template.generate(context):
            _check_size(size := size + len(piece))
            pieces.append(piece)
        return "".join(pieces)
