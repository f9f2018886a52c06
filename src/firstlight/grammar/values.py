"""Which values a JSON schema allows, as far as its types and constants say."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple
from urllib.parse import unquote

_TYPES: dict[str, set[type]] = {"string": {str}, "integer": {int}, "number": {int, float}}
_TYPES |= {"boolean": {bool}, "null": {type(None)}, "array": {list}, "object": {dict}}


def _key(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


class Values(NamedTuple):
    """Every value of some types, and some constants by their JSON."""

    types: frozenset[type]
    constants: Mapping[str, Any]

    @staticmethod
    def of(constants: Iterable[Any]) -> Values:
        return Values(frozenset(), {_key(value): value for value in constants})

    def has(self, value: Any) -> bool:
        return type(value) in self.types or _key(value) in self.constants

    def listed(self) -> list[Any] | None:
        """All of them, if they are few enough to have been named."""
        few = [value for value in (True, False, None) if type(value) in self.types]
        is_finite = self.types <= set(map(type, few))
        return list({**self.constants, **Values.of(few).constants}.values()) if is_finite else None

    def __bool__(self) -> bool:
        return bool(self.types or self.constants)

    def __and__(self, other: Values) -> Values:
        both = {**self.constants, **other.constants}.items()
        shared = {key: value for key, value in both if self.has(value) and other.has(value)}
        return Values(self.types & other.types, shared)


ANYTHING = Values(frozenset().union(*_TYPES.values()), {})


def union(every: Iterable[Values]) -> Values:
    types, constants = set[type](), dict[str, Any]()
    for values in every:
        types |= values.types
        constants |= values.constants
    return Values(frozenset(types), constants)


def members(node: Mapping[str, Any], keyword: str) -> list[Any]:
    """Nothing, if it is malformed: a tool's schema is read even where no grammar checks it."""
    return found if isinstance(found := node.get(keyword), list) else []


class Schema:
    def __init__(self, root: Any) -> None:
        self.root = root
        self._known: dict[int, Values] = {}

    def target(self, node: Mapping[str, Any]) -> Any:
        """What its $ref points to. True, which allows anything, if that is not in the schema."""
        found, reference = self.root, str(node.get("$ref"))
        with suppress(LookupError, TypeError, ValueError):
            if reference.partition("/")[0] == "#":
                for step in unquote(reference).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    found = found[int(name) if isinstance(found, list) else name]
                return found
        return True

    def reach(self, node: Any, *keywords: str) -> Iterator[dict[str, Any]]:
        """It, and each schema that it leads to by $ref and the keywords."""
        pending, seen = [node], set()
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [self.target(node), *(m for k in keywords for m in members(node, k))]

    def values(self, node: Any) -> Values:
        """It may allow fewer, but never more."""
        if not isinstance(node, dict):
            return Values.of([]) if node is False else ANYTHING
        if id(node) not in self._known:
            self._known[id(node)] = ANYTHING  # for a schema that refers to itself
            self._known[id(node)] = reduce(Values.__and__, self._bounds(node))
        return self._known[id(node)]

    def _bounds(self, node: dict[str, Any]) -> Iterator[Values]:
        yield from map(self.values, [self.target(node), *members(node, "allOf")])
        for keyword in ("anyOf", "oneOf"):
            if options := members(node, keyword):
                yield union(map(self.values, options))
        if constants := [node["const"]] if "const" in node else members(node, "enum"):
            yield Values.of(constants)
        names = members(node, "type") or [node.get("type")]
        if types := {kind for name in names for kind in _TYPES.get(str(name), ())}:
            yield Values(frozenset(types | {type(None)} if node.get("nullable") else types), {})

    def of_property(self, name: str) -> Values:
        """Nothing, if the root says nothing of that property."""
        nodes = list(self.reach(self.root, "allOf", "anyOf", "oneOf"))
        listings = [own for node in nodes if isinstance(own := node.get("properties"), dict)]
        named = [own[name] for own in listings if name in own]
        return union(
            map(self.values, named or (n.get("additionalProperties", False) for n in nodes))
        )
