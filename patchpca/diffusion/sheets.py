"""Contact sheets."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from patchpca.diffusion.inputs import cover

Tile = tuple[str, Tensor]

_GAP = 4
# The best of some thousand seeds can match about this many cells of a picture, at any size.
_COARSE_CELLS = 16
# A coarse tile is shown with this deviation, which keeps most cells short of black and white.
_COARSE_CONTRAST = 0.2
# A search's tiles are large, until there are so many that the sheet would be wider than this.
_SEARCH_SIDE, _WIDEST_SHEET = 256, 4096


def contact_sheet(
    tiles: Sequence[Tile], columns: int, side: int = 128, legend: Sequence[str] = ()
) -> Tensor:
    """Labelled grey or RGB pictures (C, H, W) in [0, 1], row by row, as one RGB picture.

    Every tile takes the first one's aspect, with its longer side `side` pixels. The lines of
    `legend` go below.
    """
    height, width = _scaled(tiles[0][1].shape[1:], side)
    font_size = max(side // 16, 12)
    font = ImageFont.load_default(font_size)
    cell_width = max(width, *(round(font.getlength(label)) for label, _ in tiles)) + _GAP
    cell_height = height + font_size + 2 * _GAP
    columns = min(columns, len(tiles))
    rows = -(-len(tiles) // columns)
    foot, line_height = rows * cell_height + _GAP, font_size + 2 * _GAP
    widest = max([columns * cell_width, *(round(font.getlength(line)) + _GAP for line in legend)])
    sheet = Image.new("RGB", (widest + _GAP, foot + len(legend) * line_height), "white")
    for index, line in enumerate(legend):
        ImageDraw.Draw(sheet).text((_GAP, foot + index * line_height), line, "dimgray", font)
    for index, (label, picture) in enumerate(tiles):
        left, top = _GAP + index % columns * cell_width, _GAP + index // columns * cell_height
        tile = cover(picture[None].float().clamp(0, 1), (height, width))[0].expand(3, -1, -1)
        pixels = tile.mul(255).round().byte().permute(1, 2, 0).cpu().numpy()
        sheet.paste(Image.fromarray(pixels), (left, top))
        ImageDraw.Draw(sheet).text((left, top + height + 1), label, "black", font)
    return torch.from_numpy(np.array(sheet)).permute(2, 0, 1) / 255


def grouped_sheet(
    groups: Sequence[Sequence[Tile]], side: int = 128, legend: Sequence[str] = ()
) -> Tensor:
    """A roughly square contact sheet that keeps each group's tiles side by side in one row."""
    width = len(groups[0])
    columns = width * math.ceil(math.sqrt(len(groups) / width))
    return contact_sheet([tile for group in groups for tile in group], columns, side, legend)


def search_sheet(
    reference: Tensor,
    best: Sequence[tuple[int, float]],
    layouts: Sequence[Tensor] | Tensor,
    generations: Sequence[Tensor] | Tensor | None = None,
) -> Tensor:
    """The reference and the seeds that `search` found, each beside its light and dark regions.

    A seed matches a picture's large regions only, and a preview's finer shapes hide that. The
    coarse tiles are grey, with about 4×4 cells, and all have the same mean and contrast. Their
    labels give the correlation with the reference's coarse tile.

    Args:
        reference: a grey or RGB picture (C, H, W) in [0, 1], of any size.
        best: what `search` returned.
        layouts: each seed's preview as such a picture. The others are cropped to its aspect.
        generations: each seed's generated image, if there is one to show.

    Returns:
        One RGB picture (3, H, W) in [0, 1].
    """
    size = layouts[0].shape[1:]
    reference = cover(reference[None].float(), _scaled(size, _SEARCH_SIDE))[0]
    step = math.sqrt(size.numel() / _COARSE_CELLS)
    rows, cols = (max(round(side / step), 1) for side in size)
    grid, target = f"{cols}x{rows}", _coarse(reference, rows, cols)

    def shown(coarse: Tensor) -> Tensor:
        enlarged = F.interpolate(coarse[None], reference.shape[1:], mode="nearest-exact")[0]
        return 0.5 + _COARSE_CONTRAST * enlarged

    groups = [[("reference", reference), (f"light and dark, {grid}", shown(target))]]
    for (seed, score), layout in zip(best, layouts, strict=True):
        coarse = _coarse(layout, rows, cols)
        match = f"match at {grid}: {(coarse * target).mean():.2f}"
        groups.append([(f"seed {seed}: score {score:.2f}", layout), (match, shown(coarse))])
    if generations is not None:
        groups[0].append(groups[0][0])
        for group, generation in zip(groups[1:], generations, strict=True):
            group.append(("generated", generation))
    across = math.ceil(math.sqrt(len(groups) * len(groups[0])))
    legend = [
        "score: how like the reference the seed's layout is, from -1 to 1. Seeds are ranked by it.",
        f"match at {grid}: the same for the grey tiles, which show only light and dark regions.",
    ]
    return grouped_sheet(groups, min(_SEARCH_SIDE, _WIDEST_SHEET // across), legend)


def _coarse(picture: Tensor, rows: int, cols: int) -> Tensor:
    """The brightness (1, rows, cols) of a picture's cells, with mean 0 and deviation 1."""
    cells = F.adaptive_avg_pool2d(picture.float().cpu().clamp(0, 1), (rows, cols))
    cells = cells.mean(0, keepdim=True) - cells.mean()
    # Differences of less than one 8-bit level are rounding, and stay grey.
    return cells / cells.square().mean().sqrt().clamp_min(1 / 255)


def _scaled(size: Sequence[int], longer_side: int) -> tuple[int, int]:
    height, width = (max(round(longer_side * side / max(size)), 1) for side in size)
    return height, width
