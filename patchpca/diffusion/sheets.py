"""Contact sheets."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from patchpca.diffusion.inputs import cover

_GAP, _CAPTION = 4, 16


def contact_sheet(tiles: Sequence[tuple[str, Tensor]], columns: int, side: int = 128) -> Tensor:
    """Labelled grey or RGB pictures (C, H, W) in [0, 1], row by row, as one RGB picture.

    Every tile takes the first one's aspect, with its longer side `side` pixels.
    """
    first = tiles[0][1].shape[1:]
    height, width = (max(round(side * size / max(first)), 1) for size in first)
    font = ImageFont.load_default(12)
    cell_width = max(width, *(round(font.getlength(label)) for label, _ in tiles)) + _GAP
    cell_height = height + _CAPTION + _GAP
    columns = min(columns, len(tiles))
    rows = -(-len(tiles) // columns)
    sheet = Image.new("RGB", (columns * cell_width + _GAP, rows * cell_height + _GAP), "white")
    for index, (label, picture) in enumerate(tiles):
        left, top = _GAP + index % columns * cell_width, _GAP + index // columns * cell_height
        tile = cover(picture[None].float().clamp(0, 1), (height, width))[0].expand(3, -1, -1)
        pixels = tile.mul(255).round().byte().permute(1, 2, 0).cpu().numpy()
        sheet.paste(Image.fromarray(pixels), (left, top))
        ImageDraw.Draw(sheet).text((left, top + height + 1), label, "black", font)
    return torch.from_numpy(np.array(sheet)).permute(2, 0, 1) / 255
