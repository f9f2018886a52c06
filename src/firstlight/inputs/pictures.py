"""From a picture as people have it to the views that a tower sees."""

from __future__ import annotations

import io
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from firstlight.errors import RequestError, bad_field, show
from firstlight.graph.batch import View
from firstlight.inputs.framing import Framing, Tiling

MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def _unusable(found: str, expected: str = "a PNG, JPEG, WebP, GIF or BMP picture") -> RequestError:
    return bad_field("image", found=found, expected=expected, fix="Save it again, or send another.")


def open_picture(source: Any) -> Image.Image:
    """Takes a file's bytes, an array or an image. Of a file, it reads no more than the size."""
    limit = f"from 1 to {MAX_PIXELS:,} pixels"
    try:
        if isinstance(source, bytes):
            picture: Image.Image = Image.open(io.BytesIO(source), formats=_FORMATS)
        elif isinstance(source, Image.Image):
            picture = source
        else:
            picture = Image.fromarray(np.asarray(source))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _unusable("an enormous picture", limit) from None
    except Exception:  # each decoder fails in its own way
        start = source[:16] if isinstance(source, bytes) else source
        raise _unusable(f"something unreadable that begins {show(start, 60)}") from None
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise _unusable(f"{picture.width:,} by {picture.height:,} pixels", limit)
    return picture


def as_rgb(picture: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, on white, and the first frame of an animation."""
    try:
        picture = ImageOps.exif_transpose(picture)
        if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave it all white
            levels = np.asarray(picture)
            is_clear = levels == picture.info.get("transparency", -1)
            picture = Image.fromarray(
                np.where(is_clear, 255, levels.clip(0, 65535) >> 8).astype("u1")
            )
        if picture.has_transparency_data:
            white = Image.new("RGBA", picture.size, "white")
            picture = Image.alpha_composite(white, picture.convert("RGBA"))
        return picture if picture.mode == "RGB" else picture.convert("RGB")
    except Exception as error:
        raise _unusable(f"a damaged picture ({str(error)[:100]})") from None


def views_of(picture: Image.Image, framing: Framing) -> list[list[View]]:
    """Any rows of tiles, and last a row with only the whole picture."""

    def view(own: Image.Image) -> View:
        return View(own.tobytes(), own.width, own.height, framing.scales, framing.shifts)

    for size in framing.sizes(picture.size):
        picture = picture.resize(size, framing.resample)
    if not isinstance(framing, Tiling) or picture.size == (tile := framing.tile, tile):
        return [[view(picture)]]
    rows = [
        [view(picture.crop((x, y, x + tile, y + tile))) for x in range(0, picture.width, tile)]
        for y in range(0, picture.height, tile)
    ]
    return [*rows, [view(picture.resize((tile, tile), framing.resample))]]
