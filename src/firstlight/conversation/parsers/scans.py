"""Generators that find the end of a call. Each is sent one character at a time, so a token costs
the same however long the call is, and how the text was cut cannot matter."""

from __future__ import annotations

from collections.abc import Generator, Iterable

# It returns how many of the characters that it was sent lie beyond the end.
Scan = Generator[None, str, int]


def _outside_strings() -> Generator[None, str, str]:
    """The next character, or the closing quote of the JSON string that it opens."""
    if (character := (yield)) == '"':
        while (character := (yield)) != '"':
            if character == "\\":
                yield
    return character


def json_end(depth: int = 0) -> Scan:
    """To where the first object or array is closed, or to a tag that shows that it never is."""
    while (character := (yield from _outside_strings())) != "<":
        depth += (character in "[{") - (character in "]}")
        if depth <= 0 and character in "]}":
            return 0
    return 1


def until(marker: str, *, in_json: bool = False) -> Scan:
    """Blanks within the marker do not count. With `in_json`, nor does one within a string."""
    tail = ""
    while tail != marker:
        character = (yield from _outside_strings()) if in_json else (yield)
        if not character.isspace():
            tail = (tail + character)[-len(marker) :]
    return 0


def one_of(words: Iterable[str]) -> Scan:
    """Through one of the words, blanks aside. If another comes, all of it lies beyond the end."""
    count, matched = 0, ""
    while words:
        count += 1
        if not (character := (yield)).isspace():
            matched += character
            if matched in (words := [word for word in words if word.startswith(matched)]):
                return 0
    return count
