"""A sheet that shows parts of an image at full size: before, after and what was removed."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from patchpca.files import convert
from patchpca.files.document import Metadata, Raster

SIDE = 256
MARGIN = 24  # has room for a line of text
GAIN = 4  # or what was removed would be hard to see

_LITTLE = 0.25  # what was removed, over how much the pixels vary
_MOST_PLACES = 12  # along each side
_BLOCK = 4  # averaging this many pixels each way leaves detail and little noise


class Crop(NamedTuple):
    title: str
    before: np.ndarray  # (H, W, 1 or 3)
    after: np.ndarray


class Comparison(NamedTuple):
    crops: list[Crop]
    icc: bytes | None


def compare(before: Any, after: Any, raster: Raster, metadata: Metadata) -> Comparison:
    """Crops of the raster's middle plane. Of a Dask array, only the crops are computed."""
    middle = tuple(size // 2 for size in raster.shape[:-3])

    def crop(pixels: Any, top: int, left: int) -> np.ndarray:
        part = np.asarray(pixels[(*middle, slice(top, top + SIDE), slice(left, left + SIDE))])
        part = np.abs(part) if np.iscomplexobj(part) else part
        return convert.upright(_light(part, raster), metadata.orientation)

    places = product(*map(_starts, raster.shape[-3:-1]))
    chosen = _choose({(top, left): crop(before, top, left) for top, left in places})
    crops = [
        Crop(f"{name}, at x {left}, y {top}", crop(before, top, left), crop(after, top, left))
        for name, (top, left) in chosen.items()
    ]
    if not (raster.dtype.kind == "u" and (raster.dtype.itemsize == 1 or raster.color == "rgb")):
        crops = _stretched(crops)  # measured values seldom fill their type's range
    return Comparison(crops, metadata.icc if raster.color == "rgb" else None)


def removed_little(before: np.ndarray, after: np.ndarray) -> bool:
    """Whether even the flatter parts of a plane (H, W, S) vary nearly as they did."""
    from patchpca.noise.sampling import blocks_of

    old, new = (blocks_of(np.moveaxis(one.real, -1, 0)).double() for one in (before, after))
    spread, removed = (one.var((2, 3)).sum(1) for one in (old, old - new))
    flat = (spread > 0) & (spread <= spread[spread > 0].nanmedian())
    return bool(removed[flat].sum() <= _LITTLE**2 * spread[flat].sum())


def _starts(length: int) -> list[int]:
    count = min(-(-2 * length // SIDE) - 1, _MOST_PLACES) if length > SIDE else 1
    return np.linspace(0, max(length - SIDE, 0), count).astype(int).tolist()


def _light(part: np.ndarray, raster: Raster) -> np.ndarray:
    """Colour or else the first channel, with 255 as white and NaN where nothing is seen."""
    light = convert.displayed(part, raster).astype(np.float64)
    if raster.dtype.kind == "u":
        light *= 255 / np.iinfo(raster.dtype).max
    if raster.color == "cmyk":
        light = (255 - light[..., :3]) * (1 - light[..., 3:4] / 255)
    unseen = ~np.isfinite(part[..., :1]) | (part[..., :1] == raster.nodata)
    if raster.alpha:
        unseen |= part[..., raster.alpha[:1]] == 0
    return np.where(unseen, np.nan, light[..., : 3 if raster.color in ("rgb", "cmyk") else 1])


def _choose(crops: dict[tuple[int, int], np.ndarray]) -> dict[str, tuple[int, int]]:
    """The flattest, the most detailed and the darkest, each another crop if there are enough."""
    # A crop that is mostly clipped or missing shows no noise.
    live = {place: np.mean(np.abs(np.diff(crop, axis=0)) > 0) for place, crop in crops.items()}
    places = [place for place in crops if not live[place] < max(live.values()) / 2]
    detail = {place: _detail(crops[place]) for place in places}
    chosen: dict[str, tuple[int, int]] = {}
    for name, rank in (
        ("flat", lambda place: detail[place]),
        ("detailed", lambda place: -detail[place]),
        ("dark", lambda place: np.nan_to_num(crops[place]).mean()),
    ):
        chosen[name] = min([p for p in places if p not in chosen.values()] or places, key=rank)
    return chosen


def _detail(crop: np.ndarray) -> float:
    small = np.asarray(Image.fromarray(crop.mean(2).astype(np.float32)).reduce(_BLOCK))
    return sum(float(np.nansum(np.abs(np.diff(small, axis=axis)))) for axis in (0, 1))


def _stretched(crops: list[Crop]) -> list[Crop]:
    values = np.stack([crop.before for crop in crops])
    values = values[~np.isnan(values)]
    black, white = np.percentile(values, (0.1, 99.9)) if values.size else (0, 1)
    scale = 255 / ((white - black) or 1)
    return [Crop(title, (a - black) * scale, (b - black) * scale) for title, a, b in crops]


def draw(comparison: Comparison) -> np.ndarray:
    """8-bit RGB, with a row for each crop."""
    height, width = comparison.crops[0].before.shape[:2]
    down, across = height + MARGIN, SIDE + MARGIN
    sheet = Image.new("RGB", (3 * across + MARGIN, 3 * down + MARGIN), "white")
    for row, (title, before, after) in enumerate(comparison.crops):
        removed = 128 + GAIN * (before - after)
        panels = {f"before: {title}": before, "after": after, f"removed, times {GAIN}": removed}
        for column, (label, values) in enumerate(panels.items()):
            left, top = MARGIN + column * across, MARGIN + row * down
            levels = np.nan_to_num(values).round().clip(0, 255).astype(np.uint8)
            sheet.paste(Image.fromarray(np.broadcast_to(levels, (height, width, 3))), (left, top))
            ImageDraw.Draw(sheet).text((left, top - 17), label, "black", font_size=13)
    return np.asarray(sheet)
