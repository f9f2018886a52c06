"""The parts of a chat message: text, and images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from firstlight.errors import bad_field, show

# For each type of part, the key that holds its image.
_IMAGE_KEYS = {"image_url": "image_url", "input_image": "image_url"}
_IMAGE_KEYS |= {"image_pil": "image_pil", "image": "image"}
# For each type of part that a template is given as text, the key that holds the text.
_TEXT_KEYS = dict.fromkeys(("text", "input_text", "output_text"), "text")
_TEXT_KEYS |= {"refusal": "refusal", "thinking": "thinking", "tool_reference": "name"}


class ImageInput(NamedTuple):
    source: Any  # a URL, a file's bytes, an array or an image
    is_coarse: bool = False


def _kind(part: Any) -> str | None:
    """A part with no type is known by its key."""
    if not isinstance(part, Mapping):
        return None
    kind = part.get("type") or next((key for key in (*_IMAGE_KEYS, "text") if key in part), None)
    return kind if isinstance(kind, str) else None


def content_parts(content: Any, where: str = "content") -> list[dict[str, str]]:
    """As a template takes them."""
    if not isinstance(content, list | str | None):
        fix = "Send the message's text as a string."
        raise bad_field(where, found=show(content), expected="text or a list of parts", fix=fix)
    parts = []
    given: list[Any] = content if isinstance(content, list) else [content or ""]
    for part in given:
        kind = _kind(part)
        if isinstance(text := part.get(_TEXT_KEYS[kind]) if kind in _TEXT_KEYS else part, str):
            parts.append({"type": "text", "text": text})
        elif kind in _IMAGE_KEYS:
            parts.append({"type": "image"})
        elif kind not in _TEXT_KEYS or text is not None or _TEXT_KEYS[kind] not in part:
            found = (
                f"a part of type {show(kind)}" if kind not in (None, *_TEXT_KEYS) else show(part)
            )
            fix = "Remove it: video, audio and files are not supported."
            raise bad_field(
                where, found=found, expected="a part of type text or image_url", fix=fix
            )
    return parts


def is_data(content: Any) -> bool:
    """Whether it is a value, such as a function returns, and not text or a list of parts."""
    if isinstance(content, list):
        return not any(isinstance(part, str) or _kind(part) for part in content)
    return not isinstance(content, str | None)


def content_text(content: Any, where: str = "content") -> str:
    return "\n".join(part["text"] for part in content_parts(content, where) if "text" in part)


def images_in(messages: Sequence[Any]) -> list[ImageInput]:
    """It passes over whatever is malformed, which rendering refuses."""
    found = []
    for message in messages if isinstance(messages, list | tuple) else ():
        content = message.get("content") if isinstance(message, Mapping) else None
        parts: list[Any] = content if isinstance(content, list) else []
        for part in parts:
            if (kind := _kind(part)) not in _IMAGE_KEYS:
                continue
            source, detail = part.get(_IMAGE_KEYS[kind]), part.get("detail")
            if isinstance(source, Mapping):
                detail = source.get("detail")
                source = source.get("url")
            found.append(ImageInput(source, is_coarse=detail == "low"))
    return found
