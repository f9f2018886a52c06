"""From an image as people have it to the views that a vision encoder sees."""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from firstlight.errors import RequestError, bad_field, show
from firstlight.graph.batch import View
from firstlight.inputs import allowance
from firstlight.inputs.image_sizes import Preprocessing, Size, Tiling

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


def _unusable(found: str, expected: str = "a PNG, JPEG, WebP, GIF or BMP image") -> RequestError:
    return bad_field("image", found=found, expected=expected, fix="Save it again, or send another.")


def open_image(source: Any) -> Image.Image:
    """Takes a file's bytes, an array or an image. Of a file, it reads no more than the size."""
    limit = f"from 1 to {MAX_PIXELS:,} pixels, and at most {MAX_SIDE:,} along a side"
    try:
        if isinstance(source, bytes):
            image: Image.Image = Image.open(io.BytesIO(source), formats=_FORMATS)
        elif isinstance(source, Image.Image):
            image = source
        else:
            image = Image.fromarray(np.asarray(source))
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _unusable("an enormous image", limit) from None
    except Exception:  # each decoder fails in its own way
        start = source[:16] if isinstance(source, bytes) else source
        raise _unusable(f"something unreadable that begins {show(start, 60)}") from None
    if not 0 < image.width * image.height <= MAX_PIXELS or max(image.size) > MAX_SIDE:
        raise _unusable(f"{image.width:,} by {image.height:,} pixels", limit)
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, and leave it all white
        levels = np.asarray(image)
        is_clear = levels == image.info.get("transparency", -1)
        image = Image.fromarray(np.where(is_clear, 255, levels.clip(0, 65535) >> 8).astype("u1"))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def as_rgb(image: Image.Image, preprocessing: Preprocessing | None = None) -> Image.Image:
    """As a viewer shows it: upright, on white, and the first frame of an animation.

    With a `preprocessing`, it is also scaled. That begins a strip at a time,
    so that a large image is never copied whole. Pillow too scales rows first, and then columns.
    """
    try:
        image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        turn, is_reversed = _TURNS.get(orientation, (None, False))
        is_sideways = turn is not None and orientation > 4
        width, height = image.size[::-1] if is_sideways else image.size
        sizes = preprocessing.sizes((width, height)) if preprocessing else [(width, height)]
        resample = preprocessing.resample if preprocessing else None
        rows = max(1, _STRIP_PIXELS // width)
        narrowed = Image.new("RGB", (min(sizes[0][0], width) if rows < height else width, height))
        for top in range(0, height, rows):
            first, last = top, min(top + rows, height)
            first, last = (height - last, height - first) if is_reversed else (first, last)
            strip = image.crop((first, 0, last, width) if is_sideways else (0, first, width, last))
            strip = _on_white(strip if turn is None else strip.transpose(turn))
            narrowed.paste(strip.resize((narrowed.width, strip.height), resample), (0, top))
        image = narrowed
        for size in sizes:
            image = image.resize(size, resample)
        return image
    except Exception as error:
        raise _unusable(f"a damaged image ({str(error)[:100]})") from None


class PendingImage:
    """An image whose header has been read, so that what decoding it will take is known."""

    def __init__(self, source: Any, preprocessing: Preprocessing) -> None:
        self._source, self._preprocessing = source, preprocessing
        is_png = isinstance(source, bytes) and source.startswith(b"\x89PNG")
        has_text = is_png and (b"zTXt" in source or b"iTXt" in source)
        self._file_bytes = 2 * len(source) if isinstance(source, bytes) else 0
        self._file_bytes += has_text and min(_MOST_TEXT_BYTES, _DEFLATE_RATIO * len(source))
        with allowance.current().working(self._file_bytes, "an image's header"):
            image = open_image(source)
            self.size, self._pixel_bytes = image.size, _decoder_bytes(image)
        self.pixels = math.prod(self.size)
        # Those of its views.
        self.scaled_pixels = math.prod(last := preprocessing.sizes(self.size)[-1])
        if isinstance(preprocessing, Tiling) and last != (preprocessing.tile, preprocessing.tile):
            self.scaled_pixels += preprocessing.tile**2

    def views(self) -> list[list[View]]:
        """Any rows of tiles, and last a row with only the whole image."""
        # Which way up it is shows only once it is decoded.
        needed = max(map(self._workspace, (self.size, self.size[::-1])))
        with allowance.current().working(needed, f"an image of {self.pixels:,} pixels"):
            return _views_of(self._source, self._preprocessing)

    def _workspace(self, size: Size) -> int:
        """The most that is held at once. Pillow stores RGB in four bytes."""
        stored, decoding = (self.pixels * own for own in self._pixel_bytes)
        (width, height), sizes = size, self._preprocessing.sizes(size)
        narrowed = 4 * min(width, sizes[0][0]) * height
        strips = 24 * min(self.pixels, _STRIP_PIXELS)
        scaled = 4 * (2 * sum(map(math.prod, sizes)) + sizes[0][0] * height * (sizes[0][0] > width))
        return self._file_bytes + max(decoding, narrowed + strips + max(stored, scaled))


def _decoder_bytes(image: Image.Image) -> tuple[int, int]:
    """For each pixel: once it is decoded, and while it is."""
    stored = 1 if image.mode in ("1", "L", "P") else 4
    if image.format == "WEBP":  # libwebp keeps two canvases, which Pillow copies
        return 12, 16
    if image.info.get("progressive"):  # libjpeg keeps every coefficient
        return stored, stored + 2 * len(image.getbands())
    return (4, 4) if image.format in ("GIF", "BMP") else (stored, stored)


def _views_of(source: Any, preprocessing: Preprocessing) -> list[list[View]]:
    def view(own: Image.Image) -> View:
        return View(
            own.tobytes(), own.width, own.height, preprocessing.scales, preprocessing.shifts
        )

    image = as_rgb(open_image(source), preprocessing)
    if not isinstance(preprocessing, Tiling) or image.size == (tile := preprocessing.tile, tile):
        return [[view(image)]]
    rows = [
        [view(image.crop((x, y, x + tile, y + tile))) for x in range(0, image.width, tile)]
        for y in range(0, image.height, tile)
    ]
    return [*rows, [view(image.resize((tile, tile), preprocessing.resample))]]
