"""Splits text that was pasted from a terminal or a web page into words. Nothing is executed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from firstlight.errors import FirstlightError, refusal, show, size_text

MAX_COMMAND_BYTES = 2**18
# Ends a command. No word can be this, as NUL characters are refused.
BREAK = "\0"

_TIDYING = (
    (r"\r\n?", "\n"),
    (r"[\u00a0\ufeff\u200b]", " "),
    (r"[\u201c\u201d]", '"'),
    (r"(?<!\S)[\u2013\u2014]-?(?=[a-z])", "--"),  # what word processors make of two hyphens
    (r"(?m)^[ \t]*```.*$", ""),
    (r"(?m)^[ \t]*>+[ \t]+(?=-)", " "),  # a continuation prompt
    (r"(?<!\S)[\\^`][ \t]*\n(?:>[ \t])?", "\n"),  # continuations of sh, cmd and PowerShell
    (r"(?<!\S)\\(?=[ \t]|$)", " "),  # one whose line was joined to the next on the way here
)
_PIECE = r"""'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)|\$|[^\s'"\\$;&|<>]+"""
_TOKEN = re.compile(
    rf"""\s+|\#[^\n]*
    |(?P<redirect>(?:\d|&)?[<>]+&?[ \t]*[^\s;&|]*)
    |(?P<stop>[;&|]+)
    |(?P<word>(?:{_PIECE})+)""",
    re.VERBOSE | re.DOTALL,
)
_VARIABLE = re.compile(r"\\([$`\"\\\n])|\$(\w+)|\$\{(\w+)(?::?-([^}]{0,4096}))?\}")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


def unreadable(found: str, expected: str, fix: str) -> FirstlightError:
    return refusal(
        "bad-command", "The command cannot be read", found=found, expected=expected, fix=fix
    )


def _too_long() -> FirstlightError:
    limit = f"at most {size_text(MAX_COMMAND_BYTES)} of text"
    return unreadable("too much, or binary data", limit, "Paste only the command.")


def split_words(text: str) -> Iterator[str]:
    """A newline is only a space, as pasting loses backslashes. Variables that the text itself sets
    are filled in, and any others are left as they were typed."""
    if len(text) > MAX_COMMAND_BYTES or "\0" in text:
        raise _too_long()
    for pattern, replacement in _TIDYING:
        text = re.sub(pattern, replacement, text)
    variables: dict[str, str] = {}
    allowance = MAX_COMMAND_BYTES

    def expand(match: re.Match[str]) -> str:
        nonlocal allowance
        if match[1]:
            return match[1].strip("\n")
        value = variables.get(match[2] or match[3], match[0] if match[4] is None else match[4])
        if (allowance := allowance - len(value)) < 0:
            raise _too_long()
        return value

    def unquote(piece: str) -> str:
        if piece[0] == "'":
            return piece[1:-1]
        if piece[0] == "\\":
            return piece[1].strip("\n")
        return _VARIABLE.sub(expand, piece[1:-1] if piece[0] == '"' else piece)

    position = 0
    while position < len(text):
        if not (token := _TOKEN.match(text, position)):
            found = f"an unclosed quote at {show(text[position : position + 40])}"
            raise unreadable(found, "quotes in pairs", "Paste the whole command.")
        position = token.end()
        if token["stop"]:
            yield BREAK
        elif token["word"]:
            pieces = re.findall(rf"(?s)\$[^'\"\\(]+|{_PIECE}", token["word"])
            word = "".join(map(unquote, pieces))
            if assignment := ASSIGNMENT.fullmatch(word):
                variables[assignment[1]] = assignment[2]
            yield word
