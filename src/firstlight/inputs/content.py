"""The parts of a chat message: text, and pictures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from firstlight.errors import bad_field, show

# For each type of part, the key that holds its picture.
_PICTURE_KEYS = {"image_url": "image_url", "input_image": "image_url"}
_PICTURE_KEYS |= {"image_pil": "image_pil", "image": "image"}


class Picture(NamedTuple):
    source: Any  # a URL, a file's bytes, an array or an image
    is_coarse: bool = False


def _is_picture(part: Any) -> bool:
    return isinstance(part, Mapping) and str(part.get("type")) in _PICTURE_KEYS


def content_parts(content: Any, where: str = "content") -> list[dict[str, str]]:
    """As a template takes them."""
    if not isinstance(content, list | str | None):
        fix = "Send the message's text as a string."
        raise bad_field(where, found=show(content), expected="text or a list of parts", fix=fix)
    parts = []
    given: list[Any] = content if isinstance(content, list) else [content or ""]
    for part in given:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(text := part.get("text") if kind == "text" else part, str):
            parts.append({"type": "text", "text": text})
        elif _is_picture(part):
            parts.append({"type": "image"})
        else:
            found = f"a part of type {show(kind)}" if kind not in (None, "text") else show(part)
            fix = "Remove it: video, audio and files are not supported."
            raise bad_field(
                where, found=found, expected="a part of type text or image_url", fix=fix
            )
    return parts


def content_text(content: Any, where: str = "content") -> str:
    return "\n".join(part["text"] for part in content_parts(content, where) if "text" in part)


def pictures_in(messages: Sequence[Any]) -> list[Picture]:
    """It passes over whatever is malformed, which rendering refuses."""
    found = []
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        parts: list[Any] = content if isinstance(content, list) else []
        for part in (part for part in parts if _is_picture(part)):
            source, detail = part.get(_PICTURE_KEYS[part["type"]]), part.get("detail")
            if isinstance(source, Mapping):
                detail = source.get("detail")
                source = source.get("url")
            found.append(Picture(source, is_coarse=detail == "low"))
    return found
