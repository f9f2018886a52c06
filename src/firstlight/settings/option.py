"""One option's declaration, and the reading of given values against a table of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from firstlight.errors import Problem, Problems, show, suggestion
from firstlight.settings import values

# Writes an option's name as the user would have.
Spell = Callable[[str], str]


@dataclass(frozen=True)
class Option:
    read: values.Reader
    help: str
    secret: bool = False


def flag_name(name: str) -> str:
    return name if name.startswith("-") else "--" + name.replace("_", "-")


def _unknown(name: str, value: Any, options: Mapping[str, Option], spell: Spell) -> Problem:
    """A typo's value goes to the option that was meant, if that can take it."""
    hint = suggestion(spell(name), map(spell, options)).strip()
    meant = next((known for known in options if hint.endswith(f" {spell(known)}?")), None)
    changes: dict[str, Any] | None = {}
    if meant:
        read = options[meant].read
        try:
            changes = {meant: read(True if value == "" and read is values.boolean else value)}
        except (TypeError, ValueError):
            changes = None
    what, expected = "Firstlight has no such option", "an option that --help lists"
    return Problem(
        "unknown-option", what, show(spell(name)), expected, hint or "Remove it.", changes
    )


def salvage_options(
    given: Mapping[str, Any], options: Mapping[str, Option], spell: Spell
) -> tuple[dict[str, Any], Problems]:
    """The values that could be read, and a problem for each of the others."""
    accepted: dict[str, Any] = {}
    problems = []
    for name, value in given.items():
        if name not in options:
            problems.append(_unknown(name, value, options, spell))
        elif value is not None:
            option = options[name]
            try:
                accepted[name] = option.read(value)
            except ValueError as error:
                what = f"{spell(name)} cannot take this value"
                found = "no value" if isinstance(value, str) and not value else show(value)
                found = "an invalid secret" if option.secret and value else found
                fix = f"Correct {spell(name)}, or leave it out."
                # No command is suggested that would quietly drop a key.
                changes = None if option.secret else dict[str, Any]()
                problems.append(Problem("bad-option", what, found, str(error), fix, changes))
    return accepted, Problems(problems)


def read_options(
    given: Mapping[str, Any], options: Mapping[str, Option], spell: Spell
) -> dict[str, Any]:
    """Checks every value at once."""
    accepted, problems = salvage_options(given, options, spell)
    problems.raise_any()
    return accepted
