"""Refusing an image by its header, before memory is set aside for it."""

from math import prod

MAX_MEGAPIXELS = 1000.0


def check_size(shape: tuple[int, ...], max_megapixels: float) -> None:
    """Check (..., H, W, S), which is to be held at once. Every four samples count as a pixel."""
    megapixels = prod(shape[:-1]) * max(1, shape[-1] / 4) / 1e6
    if megapixels > max_megapixels:
        raise ValueError(
            f"it has {megapixels:,.6g} megapixels, over the limit of {max_megapixels:,g}; "
            "--max-megapixels raises the limit"
        )
