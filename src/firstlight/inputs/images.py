"""From a picture as people have it to the views that a tower sees."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from firstlight.errors import RequestError, bad_field, show
from firstlight.graph.batch import View
from firstlight.inputs import allowance
from firstlight.inputs.image_sizes import Framing, Size, Tiling

MAX_PIXELS, MAX_SIDE = 2**26, 2**16
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_STRIP_PIXELS = 2**20
# The most that Pillow lets a PNG's compressed comments grow to, and deflate's highest ratio.
_MOST_TEXT_BYTES, _DEFLATE_RATIO = 2**26, 1032
# For each EXIF orientation: how to turn it upright, and whether its rows are stored last first.
_TURNS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False),
    3: (Image.Transpose.ROTATE_180, True),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, True),
    5: (Image.Transpose.TRANSPOSE, False),
    6: (Image.Transpose.ROTATE_270, False),
    7: (Image.Transpose.TRANSVERSE, True),
    8: (Image.Transpose.ROTATE_90, True),
}


def _unusable(found: str, expected: str = "a PNG, JPEG, WebP, GIF or BMP picture") -> RequestError:
    return bad_field("image", found=found, expected=expected, fix="Save it again, or send another.")


def open_picture(source: Any) -> Image.Image:
    """Takes a file's bytes, an array or an image. Of a file, it reads no more than the size."""
    limit = f"from 1 to {MAX_PIXELS:,} pixels, and at most {MAX_SIDE:,} along a side"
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
    if not 0 < picture.width * picture.height <= MAX_PIXELS or max(picture.size) > MAX_SIDE:
        raise _unusable(f"{picture.width:,} by {picture.height:,} pixels", limit)
    return picture


def _on_white(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave it all white
        levels = np.asarray(picture)
        is_clear = levels == picture.info.get("transparency", -1)
        picture = Image.fromarray(np.where(is_clear, 255, levels.clip(0, 65535) >> 8).astype("u1"))
    if picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert("RGB")


def as_rgb(picture: Image.Image, framing: Framing | None = None) -> Image.Image:
    """As a viewer shows it: upright, on white, and the first frame of an animation.

    With a `framing`, it is also scaled. That begins a strip at a time,
    so that a large image is never copied whole. Pillow too scales rows first, and then columns.
    """
    try:
        picture.load()
        orientation = picture.getexif().get(ExifTags.Base.Orientation, 1)
        turn, is_reversed = _TURNS.get(orientation, (None, False))
        is_sideways = turn is not None and orientation > 4
        width, height = picture.size[::-1] if is_sideways else picture.size
        sizes = framing.sizes((width, height)) if framing else [(width, height)]
        resample = framing.resample if framing else None
        rows = max(1, _STRIP_PIXELS // width)
        narrowed = Image.new("RGB", (min(sizes[0][0], width) if rows < height else width, height))
        for top in range(0, height, rows):
            first, last = top, min(top + rows, height)
            first, last = (height - last, height - first) if is_reversed else (first, last)
            strip = picture.crop(
                (first, 0, last, width) if is_sideways else (0, first, width, last)
            )
            strip = _on_white(strip if turn is None else strip.transpose(turn))
            narrowed.paste(strip.resize((narrowed.width, strip.height), resample), (0, top))
        picture = narrowed
        for size in sizes:
            picture = picture.resize(size, resample)
        return picture
    except Exception as error:
        raise _unusable(f"a damaged picture ({str(error)[:100]})") from None


class PendingImage:
    """An image whose header has been read, so that what decoding it will take is known."""

    def __init__(self, source: Any, framing: Framing) -> None:
        self._source, self._framing = source, framing
        is_png = isinstance(source, bytes) and source.startswith(b"\x89PNG")
        has_text = is_png and (b"zTXt" in source or b"iTXt" in source)
        self._file_bytes = 2 * len(source) if isinstance(source, bytes) else 0
        self._file_bytes += has_text and min(_MOST_TEXT_BYTES, _DEFLATE_RATIO * len(source))
        with allowance.current().working(self._file_bytes, "an image's header"):
            picture = open_picture(source)
            self.size, self._pixel_bytes = picture.size, _decoder_bytes(picture)
        self.pixels = math.prod(self.size)
        # Those of its views.
        self.scaled_pixels = math.prod(last := framing.sizes(self.size)[-1])
        if isinstance(framing, Tiling) and last != (framing.tile, framing.tile):
            self.scaled_pixels += framing.tile**2

    def views(self) -> list[list[View]]:
        """Any rows of tiles, and last a row with only the whole picture."""
        # Which way up it is shows only once it is decoded.
        needed = max(map(self._workspace, (self.size, self.size[::-1])))
        with allowance.current().working(needed, f"an image of {self.pixels:,} pixels"):
            return _views_of(self._source, self._framing)

    def _workspace(self, size: Size) -> int:
        """The most that is held at once. Pillow stores RGB in four bytes."""
        stored, decoding = (self.pixels * own for own in self._pixel_bytes)
        (width, height), sizes = size, self._framing.sizes(size)
        narrowed = 4 * min(width, sizes[0][0]) * height
        strips = 24 * min(self.pixels, _STRIP_PIXELS)
        scaled = 4 * (2 * sum(map(math.prod, sizes)) + sizes[0][0] * height * (sizes[0][0] > width))
        return self._file_bytes + max(decoding, narrowed + strips + max(stored, scaled))


def _decoder_bytes(picture: Image.Image) -> tuple[int, int]:
    """For each pixel: once it is decoded, and while it is."""
    stored = 1 if picture.mode in ("1", "L", "P") else 4
    if picture.format == "WEBP":  # libwebp keeps two canvases, which Pillow copies
        return 12, 16
    if picture.info.get("progressive"):  # libjpeg keeps every coefficient
        return stored, stored + 2 * len(picture.getbands())
    return (4, 4) if picture.format in ("GIF", "BMP") else (stored, stored)


def _views_of(source: Any, framing: Framing) -> list[list[View]]:
    def view(own: Image.Image) -> View:
        return View(own.tobytes(), own.width, own.height, framing.scales, framing.shifts)

    picture = as_rgb(open_picture(source), framing)
    if not isinstance(framing, Tiling) or picture.size == (tile := framing.tile, tile):
        return [[view(picture)]]
    rows = [
        [view(picture.crop((x, y, x + tile, y + tile))) for x in range(0, picture.width, tile)]
        for y in range(0, picture.height, tile)
    ]
    return [*rows, [view(picture.resize((tile, tile), framing.resample))]]
