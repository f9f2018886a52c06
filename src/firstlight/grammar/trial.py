"""Compiles each new grammar first in another process, under caps on time and memory.

llguidance's own limits are looked at only between its stages, and a few kilobytes can make one
stage take gigabytes, or overflow its stack. Only a process can be stopped in the middle of one.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from firstlight.errors import RequestError, listing, show, size_text
from firstlight.grammar.limits import MAX_COMPILE_BYTES, MAX_COMPILE_SECONDS, invalid
from firstlight.grammar.matchers import build, check, on_a_deep_stack, translate
from firstlight.inputs import allowance

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_START = f"import sys; sys.path = sys.argv[2:]; from {__name__} import serve; serve()"


class Tried(NamedTuple):
    """A grammar in llguidance's own form, what it leaves out, and the bytes that it took."""

    text: str
    unenforced: str
    peak: int
    kept: int


class _Tokens:
    """A vocabulary as llguidance's wrapper takes one. Having no merges, it is far smaller."""

    bos_token_id = None

    def __init__(self, vocabulary: LLTokenizer) -> None:
        ids = range(vocabulary.vocab_size)
        self.tokens = [vocabulary.decode_bytes([token]) for token in ids]
        self.special_token_ids = list(filter(vocabulary.is_special_token, ids))
        self.eos_token_id = vocabulary.eos_token
        self._bytes = {text[0]: i for i, text in enumerate(self.tokens) if len(text) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text if byte in self._bytes]


class Trials:
    """The other process. It starts with the first grammar, and ends when its input is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, vocabulary: LLTokenizer, form: str, text: str) -> Tried:
        cap = int(min(MAX_COMPILE_BYTES, allowance.current().workspace))
        with self._lock, allowance.current().working(cap, "compiling its grammar"):
            try:
                if not self._process or self._process.poll() is not None:
                    self._start()
                    self._ask(_Tokens(vocabulary))
                answer: Tried | RequestError = self._ask((form, text, cap))
            except BaseException:  # after Ctrl-C, its answer would be taken for the next one's
                if self._process:
                    _end(self._process)
                raise
        if isinstance(answer, RequestError):
            raise answer
        return answer

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, "firstlight-grammars", *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A thread's own arena would take address space, which is what the cap counts.
            env=os.environ | {"MALLOC_ARENA_MAX": "1"},
            start_new_session=True,
        )
        weakref.finalize(self, _end, self._process)

    def _ask(self, question: object) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        pickle.dump(question, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:
        process.kill()


def serve() -> None:
    """Forks for each grammar, so that the vocabulary is indexed once and nothing is left over."""
    from llguidance import LLTokenizer, TokenizerWrapper

    questions, answer = sys.stdin.buffer, pickle.dumps(None)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        vocabulary = LLTokenizer(TokenizerWrapper(pickle.load(questions)))
        while True:
            sys.stdout.buffer.write(answer)
            sys.stdout.buffer.flush()
            answer = _in_a_fork(vocabulary, *pickle.load(questions))


def _in_a_fork(vocabulary: LLTokenizer, form: str, text: str, cap: int) -> bytes:
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            _limit(cap)
            with open(writing, "wb") as pipe:
                pickle.dump(on_a_deep_stack(lambda: _try(vocabulary, form, text), cap // 4), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    if os.waitpid(child, 0)[1] == 0:
        return answer
    expected = f"one that compiles within {MAX_COMPILE_SECONDS} s and {size_text(cap)}"
    return pickle.dumps(invalid("a grammar that is too costly", expected))


def _limit(cap: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust reports its own death
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    with suppress(ValueError):  # there is a lower limit already
        resource.setrlimit(resource.RLIMIT_AS, (mapped + cap,) * 2)
    signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_SECONDS)


class _Heap(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_int * 10),)


def _memory() -> tuple[int, int]:
    """The most that this process has had resident, and what it has allocated now."""
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = _Heap
    counts = mallinfo().counts
    mapped, in_heap = counts[4], counts[7]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, mapped + in_heap


def _try(vocabulary: LLTokenizer, form: str, text: str) -> Tried | RequestError:
    unenforced: list[str] = []
    before = _memory()
    try:
        text = translate(form, text, unenforced)
        check(matcher := build(vocabulary, text))
    except RequestError as error:
        return error
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        return invalid(f"a malformed schema ({str(error)[:200]})")
    peak, kept = (max(0, now - then) for now, then in zip(_memory(), before, strict=True))
    unenforced += map(show, matcher.get_grammar_warnings())
    return Tried(text, listing(dict.fromkeys(unenforced), 8), max(peak, kept), kept)
