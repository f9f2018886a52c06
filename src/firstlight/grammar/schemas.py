"""Rewrites a JSON schema in the keywords that llguidance enforces, and names what is left."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain, combinations, islice, permutations
from typing import Any

from firstlight.errors import show
from firstlight.grammar.limits import check_pattern
from firstlight.grammar.patterns import Rewritten
from firstlight.grammar.values import Schema, Values, members

Node = dict[str, Any]

# Keywords whose value is a schema or a list of them, and those whose value has schemas by name.
_NESTED: tuple[str, ...] = ("allOf", "anyOf", "oneOf", "additionalProperties")
_NESTED += ("items", "prefixItems", "additionalItems")
_BY_NAME = ("properties", "patternProperties")
_UNENFORCED = {"not", "if", "contains", "propertyNames", "uniqueItems", "contentSchema"}
_UNENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties"}
# They say nothing alone, and beside a $ref they can keep a recursive schema from compiling.
_IDLE = ("discriminator", "deprecated", "then", "else", "minContains", "maxContains")
_STRING_KEYWORDS = ("maxLength", "minLength", "format", "pattern")
# A set of named values becomes a list of its orderings, if there are no more than these.
_MAX_ORDERINGS = 400

_OWN_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "uri", "uuid"}
_OWN_FORMATS |= {"ipv4", "ipv6"}
_ANY_STRING = {"binary", "password", "path", "file-path", "directory-path"}
_UUID = "^H{8}-H{4}-%sH{3}-[89abAB]H{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_BASE64 = "^(?:B{4})*(?:B{2}==|B{3}=)?$"
_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_FORMAT_PATTERNS = {f"uuid{version}": _UUID % version for version in range(1, 9)} | {
    "base64": _BASE64.replace("B", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("B", "[A-Za-z0-9_-]"),
    "fraction": r"^-?\d+(?:/[1-9]\d*|\.\d+)?$",
    "ipv4interface": rf"^{_OCTET}(?:\.{_OCTET}){{3}}(?:/(?:3[0-2]|[12]?\d))?$",
    "json-pointer": "^(?:/(?:[^~/]|~[01])*)*$",
    "jwt": r"^[\w-]+\.[\w-]+\.[\w-]*$",
}


def subschemas(schema: Schema) -> Iterator[Node]:
    """Each that can apply. What the caller adds to one is visited too."""
    pending, seen = [schema.root], {}
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and id(node) not in seen:
            seen[id(node)] = node
            yield node
            pending += [schema.target(node), *map(node.get, _NESTED)]
            pending += [list(node[k].values()) for k in _BY_NAME if isinstance(node.get(k), dict)]


def _compiles(keywords: Node) -> bool:
    """Whether llguidance takes these of a string's keywords, if only to find that none fits."""
    from llguidance import LLMatcher

    string = json.dumps({"anyOf": [{"type": "null"}, {"type": "string", **keywords}]})
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(string))


def _require(node: Node, schema: Node) -> None:
    node["allOf"] = [*members(node, "allOf"), schema]


class Rewriter:
    """Changes the schema in place. `unenforced` then names each part that an output may break."""

    def __init__(self, root: Node) -> None:
        self._schema, self.unenforced = Schema(root), list[str]()
        self._name_targets(root)
        for node in subschemas(self._schema):
            for rewrite in (self._one_of, self._not, self._names, self._set, self._string):
                rewrite(node)
            self.unenforced += sorted(node.keys() & _UNENFORCED)
            for keyword in (*_UNENFORCED, *_IDLE):
                node.pop(keyword, None)
        # It then warns of whatever else it cannot do, in place of refusing.
        root["x-guidance"] = {"lenient": True} | root.get("x-guidance", {})

    def _name_targets(self, root: Node) -> None:
        """Zod 3 refers to a part by its path, which rewriting may move."""
        for node in list(subschemas(self._schema)):
            steps = str(node.get("$ref")).split("/")
            is_moved = "oneOf" in steps or "additionalProperties" in steps
            if is_moved and isinstance(target := self._schema.target(node), dict):
                name = node["$ref"].encode().hex()
                root.setdefault("$defs", {})[name], node["$ref"] = target, f"#/$defs/{name}"

    def _one_of(self, node: Node) -> None:
        """It is anyOf if no value fits two options, which llguidance cannot see behind a $ref."""
        if not (options := members(node, "oneOf")):
            return
        discriminator = node.get("discriminator")
        if isinstance(discriminator, dict) and (tag := discriminator.get("propertyName")):
            # Pydantic needs the tag to read an answer, even where it has a default.
            for leaf in chain(*map(self._leaves, options)):
                if tag in leaf.get("properties", ()) and tag not in members(leaf, "required"):
                    leaf["required"] = [*members(leaf, "required"), tag]
        # A long list of constants would have too many pairs.
        constants = Values.of(o["const"] for o in options if isinstance(o, dict) and "const" in o)
        pairs = combinations(options, 2) if len(constants.constants) < len(options) else ()
        if not all(self._are_disjoint(*pair) for pair in pairs):
            self.unenforced.append("oneOf (a value may fit more than one option)")
        if "anyOf" in node:
            _require(node, {"anyOf": node.pop("anyOf")})
        # In its place, since the order of keywords sets the order of properties.
        renamed = {"anyOf" if key == "oneOf" else key: value for key, value in node.items()}
        node.clear()
        node.update(renamed)

    def _leaves(self, node: Any) -> list[Node]:
        reached = self._schema.reach(node, "anyOf", "oneOf")
        return [own for own in reached if not own.keys() & {"$ref", "anyOf", "oneOf"}]

    def _are_disjoint(self, first: Any, second: Any) -> bool:
        values = self._schema.values

        def differ(a: Node, b: Node) -> bool:
            ours, theirs = a.get("properties", {}), b.get("properties", {})
            tags = members(a, "required") + members(b, "required")
            return any(not values(ours.get(tag)) & values(theirs.get(tag)) for tag in tags)

        if not (shared := values(first) & values(second)):
            return True
        pairs = [(a, b) for a in self._leaves(first) for b in self._leaves(second)]
        return (
            shared == Values(frozenset([dict]), {})
            and bool(pairs)
            and all(differ(*pair) for pair in pairs)
        )

    def _not(self, node: Node) -> None:
        if node.get("not") in ({}, True):
            del node["not"]
            node["enum"] = []
        elif node.get("not") == {"type": "null"}:
            del node["not"]
            _require(node, {"type": ["boolean", "number", "string", "array", "object"]})

    def _names(self, node: Node) -> None:
        """propertyNames becomes properties, or patternProperties."""
        if "propertyNames" not in node:
            return
        rules = {
            key: value
            for own in self._schema.reach(node["propertyNames"])
            for key, value in own.items()
            if key in (*_STRING_KEYWORDS, *_NESTED, "not")
        }
        listed = self._schema.values(node["propertyNames"]).listed()
        others = node.get("additionalProperties", True)
        if listed is None and not rules:
            pass
        elif "patternProperties" in node:
            return
        elif listed is not None:
            known = node.get("properties", {})
            names = (name if isinstance(name, str) else json.dumps(name) for name in listed)
            node["properties"] = {name: known.get(name, others) for name in names}
            node["additionalProperties"] = False
        elif "properties" not in node and (pattern := _name_pattern(rules)):
            node["patternProperties"], node["additionalProperties"] = {pattern: others}, False
        else:
            return
        del node["propertyNames"]

    def _set(self, node: Node) -> None:
        most = node.get("maxItems")
        if not node.get("uniqueItems") or most in (0, 1):
            node.pop("uniqueItems", None)
        elif "prefixItems" not in node and (
            listed := self._schema.values(node.get("items")).listed()
        ):
            node["maxItems"] = most = min(len(listed), most or len(listed))
            sizes = range(node.get("minItems", 0), most + 1)
            every = chain.from_iterable(permutations(listed, size) for size in sizes)
            if len(orderings := list(islice(every, _MAX_ORDERINGS + 1))) <= _MAX_ORDERINGS:
                del node["uniqueItems"]
                others = {"type": ["null", "boolean", "number", "string", "object"]}
                _require(node, {"anyOf": [{"enum": orderings}, others]})

    def _string(self, node: Node) -> None:
        self._format(node)
        for pattern in (node.get("pattern", ""), *node.get("patternProperties", ())):
            check_pattern(pattern)
        rules = {key: node[key] for key in _STRING_KEYWORDS if key in node}
        if not rules.keys() & {"format", "pattern"} or _compiles(rules):
            return
        if "pattern" in rules and not _compiles({"pattern": rules["pattern"]}):
            self._pattern(node, rules)
        # Each is sound, but llguidance cannot tell whether any string fits them all.
        while len(rules) > 1 and not _compiles(rules):
            del node[keyword := next(iter(rules))], rules[keyword]
            self.unenforced.append(f"{keyword} beside a pattern or format")

    def _format(self, node: Node) -> None:
        name = node.get("format", "base64" if node.get("contentEncoding") == "base64" else None)
        if name is None or name in _OWN_FORMATS:
            return
        node.pop("format", None)
        # Zod spells each of its own formats out.
        is_spelled = any("pattern" in own for own in self._schema.reach(node, "allOf"))
        if is_spelled or name in _ANY_STRING or str not in self._schema.values(node).types:
            return
        if name in _FORMAT_PATTERNS:
            node["pattern"] = _FORMAT_PATTERNS[name]
        elif name == "ipvanyaddress":
            _require(node, {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})
        else:
            self.unenforced.append(f"the format {show(name, 40)}")

    def _pattern(self, node: Node, rules: Node) -> None:
        pattern = rules["pattern"]
        if not _is_pattern(pattern):
            return  # llguidance says what is wrong with it
        del node["pattern"], rules["pattern"]
        rewritten = Rewritten(pattern)
        whole = [[option.pattern, *option.conditions] for option in rewritten.options]
        for options in (whole, [patterns[:1] for patterns in whole]):
            schema = {"anyOf": [{"allOf": [{"pattern": p} for p in own]} for own in options]}
            if _compiles(rules | schema):
                _require(node, schema)
                if options is whole and rewritten.is_exact:
                    return
                break
        self.unenforced.append(f"part of the pattern {show(pattern, 80)}")


def _is_pattern(text: str) -> bool:
    """Whether its brackets are in order, which every dialect asks."""
    bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", text, flags=re.DOTALL)
    return "[" not in bare and bare.count("(") == bare.count(")")


def _name_pattern(rules: Node) -> str | None:
    """One pattern that says all that the rules do."""
    if rules.keys() <= {"minLength", "maxLength"}:
        return rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    formats = _FORMAT_PATTERNS | {"uuid": _UUID % "[1-8]"}
    pattern = rules.get("pattern") or formats.get(rules.get("format", ""))
    is_alone = rules.keys() <= {"pattern", "format"}
    return pattern if pattern and is_alone and _compiles({"pattern": pattern}) else None
