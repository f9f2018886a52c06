"""The sizes that an image is scaled to, as its model's processor has them. Plain arithmetic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from firstlight.checkpoint import Config
from firstlight.errors import refusal, show
from firstlight.graph.ops import VisionEncoder

Size = tuple[int, int]  # width and height

_MOST_PIXELS = 2**28
_LONGEST_TILED_EDGE = 4096
_LANCZOS, _BICUBIC = 1, 3
# They say how a video would be read.
_FOR_VIDEO = ("fps", "num_frames", "min_frames", "max_frames", "do_sample_frames")


@dataclass(frozen=True)
class Preprocessing:
    """One view of any shape, between `least` and `most` pixels."""

    cell: int  # the side of what one token stands for
    resample: int
    scales: tuple[float, ...]
    shifts: tuple[float, ...]
    least: int
    most: int

    @property
    def view_tokens(self) -> int:
        return max(1, self.most // self.cell**2)

    @property
    def image_tokens(self) -> int:
        return self.view_tokens

    def within(self, pixels: int) -> Preprocessing:
        return replace(self, least=min(self.least, pixels), most=pixels)

    def sizes(self, size: Size) -> list[Size]:
        """What it is scaled to, in turn."""
        cells = [round(side / self.cell) for side in size]
        if math.prod(cells) * self.cell**2 > self.most:
            shrink = math.sqrt(math.prod(size) / self.most)
            cells = [max(1, math.floor(side / shrink / self.cell)) for side in size]
        elif math.prod(cells) * self.cell**2 < self.least:
            grow = math.sqrt(self.least / math.prod(size))
            cells = [math.ceil(side * grow / self.cell) for side in size]
        # A thread of an image is still one cell wide, so its length must give.
        short = min(*cells, math.isqrt(self.view_tokens))
        long = min(max(cells), self.view_tokens // short)
        across, down = (long, short) if cells[0] > cells[1] else (short, long)
        return [(across * self.cell, down * self.cell)]


@dataclass(frozen=True)
class Tiling(Preprocessing):
    """Square tiles of the image, once its longer edge is the root of `most`; then the whole."""

    tile: int
    splits: bool

    @property
    def view_tokens(self) -> int:
        return (self.tile // self.cell) ** 2

    @property
    def image_tokens(self) -> int:
        along = -(-math.isqrt(self.most) // self.tile) if self.splits else 1
        return (along**2 + (along > 1)) * self.view_tokens

    def sizes(self, size: Size) -> list[Size]:
        def scaled(own: Size, long: int, unit: int) -> Size:
            ratio = own[0] / own[1]
            short = int(long / ratio if ratio >= 1 else long * ratio)
            short = max(1, -(-short // unit) * unit)
            return (long, short) if ratio >= 1 else (short, long)

        def whole_tiles(length: int) -> int:
            return -(-length // self.tile) * self.tile

        first = scaled(size, math.isqrt(self.most), 2)
        if not self.splits:
            return [first, (self.tile, self.tile)]
        width, height = scaled(first, whole_tiles(max(first)), 1)
        return [first, (whole_tiles(width), whole_tiles(height))]


def _channels(config: Config, key: str, least: float) -> list[float]:
    def test(value: Any) -> bool:
        every = value if isinstance(value, list) and len(value) == 3 else [value]
        return all(type(n) in (int, float) and least <= n < 1e6 for n in every)

    value = config.read(key, 0.5, test, "a number for each of three channels")
    return value if isinstance(value, list) else [value] * 3


def read_preprocessing(
    vision: VisionEncoder, config: Config, given: Mapping[str, Any] | None
) -> Preprocessing:
    """The defaults are those of the families' publishers."""
    for key, own in (("patch_size", vision.patch), ("merge_size", vision.merge)):
        if config.count(key, own) != own:
            raise config.refuse(key, f"{own}, as in config.json")
    factor = config.number("rescale_factor", 1 / 255) if config.switch("do_rescale", True) else 1
    means, deviations = [0.0] * 3, [1.0] * 3
    if config.switch("do_normalize", True):
        means, deviations = (
            _channels(config, "image_mean", -1e6),
            _channels(config, "image_std", 1e-6),
        )
    common = (
        vision.patch * vision.merge,
        config.count("resample", _LANCZOS if vision.is_tiled else _BICUBIC, low=0, high=5),
        tuple(factor / deviation for deviation in deviations),
        tuple(-mean / deviation for mean, deviation in zip(means, deviations, strict=True)),
    )
    preprocessing = Preprocessing(*common, least=2**16, most=2**24)
    if vision.is_tiled:
        tile = vision.side * vision.patch
        if config.section("max_image_size").count("longest_edge", tile) != tile:
            raise config.refuse("max_image_size", f"a longest_edge of {tile}, as in config.json")
        preprocessing = Tiling(
            *common, 1, min(4 * tile, _LONGEST_TILED_EDGE) ** 2, tile, splits=True
        )
    return adjusted(_sized(preprocessing, config), given)


def adjusted(preprocessing: Preprocessing, given: Mapping[str, Any] | None) -> Preprocessing:
    """By `mm_processor_kwargs`."""
    own = ["do_image_splitting"] if isinstance(preprocessing, Tiling) else ["min_pixels"]
    known = ["max_pixels", *own, "size", "do_resize"]
    if unknown := [key for key in given or () if key not in (*known, *_FOR_VIDEO)]:
        what, fix = "mm_processor_kwargs has a key that this model lacks", "Leave it out."
        raise refusal(
            "bad-option", what, found=show(unknown[0]), expected=", ".join(known), fix=fix
        )
    return _sized(preprocessing, Config(given or {}, Path("mm_processor_kwargs")))


def _sized(preprocessing: Preprocessing, config: Config) -> Preprocessing:
    size, least, most = config.section("size"), preprocessing.least, preprocessing.most
    if isinstance(preprocessing, Tiling):
        most = size.count("longest_edge", math.isqrt(most), high=_LONGEST_TILED_EDGE) ** 2
        most = min(config.count("max_pixels", most, high=_MOST_PIXELS), _LONGEST_TILED_EDGE**2)
        if not config.switch("do_resize", True):
            raise config.refuse("do_resize", "true, as this model takes whole tiles")
        return replace(
            preprocessing,
            most=most,
            splits=config.switch("do_image_splitting", preprocessing.splits),
        )
    for holder, keys in (
        (size, ("shortest_edge", "longest_edge")),
        (config, ("min_pixels", "max_pixels")),
    ):
        least = holder.count(keys[0], least, high=_MOST_PIXELS)
        most = holder.count(keys[1], most, high=_MOST_PIXELS)
    # An image that its sender has scaled already is left as it is, if the plan has room for it.
    least = least if config.switch("do_resize", True) else 1
    return replace(preprocessing, least=least).within(most)
