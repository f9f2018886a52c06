"""`--config`: flags in a YAML file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from firstlight.checkpoint import read_text
from firstlight.errors import FirstlightError, refusal, show

MAX_CHARACTERS = 2**20
MAX_NESTING = 64


def read_config_file(path: Path) -> Iterator[tuple[str, Any]]:
    """Each key and its value. A plain value stays as it was typed: 0123 is a key, not a number."""

    def refuse(found: str, fix: str = "Correct the file.") -> FirstlightError:
        expected = "YAML with a line such as `max-model-len: 4096` for each flag"
        what = f"The flags in {path} cannot be read"
        return refusal("bad-config", what, found=found, expected=expected, fix=fix)

    if not os.path.exists(path):
        raise refuse("no such file", "Correct the path after --config.")
    text = read_text(path)
    if len(text) > MAX_CHARACTERS:
        raise refuse(f"more than {MAX_CHARACTERS:,} characters")
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise refuse(f"values nested more than {MAX_NESTING} deep")
            if isinstance(event, yaml.AliasEvent):  # a few of them can stand for gigabytes
                raise refuse(f"the alias *{event.anchor}, whose value must be written out")
        root = yaml.compose(text, yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise refuse("no flags" if root is None else f"{show(text.strip(), 60)}")
        for key, node in root.value:
            if not isinstance(key, yaml.ScalarNode):
                raise refuse(f"a key that is no name, on line {key.start_mark.line + 1}")
            yield key.value, _value(node)
    except FirstlightError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", on line {mark.line + 1}" if mark else ""
        raise refuse(f"{str(getattr(error, 'problem', error))[:200]}{where}") from None


def _value(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return list(map(_value, node.value))
    if isinstance(node, yaml.ScalarNode) and not node.tag.endswith((":null", ":bool")):
        return node.value
    return yaml.SafeLoader("").construct_object(node, deep=True)
