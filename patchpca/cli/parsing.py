"""Seeds, sizes and output names, as the commands take them."""

import re
from pathlib import Path

PICTURES = (".png", ".jpg", ".jpeg", ".webp")


def seed_ranges(text: str) -> list[range]:
    """Text such as 0-15,42 as ranges, which take no memory however long they are."""
    ranges = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]+)(?:-([0-9]+))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < 2**64:
            raise ValueError(f"seeds must look like 0-15 or 3,7,20-29, not '{text}'")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges


def count(ranges: list[range]) -> int:
    return sum(seeds.stop - seeds.start for seeds in ranges)


def height_and_width(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9][0-9]*)(?:[x×]([1-9][0-9]*))?", text)
    if not match:
        raise ValueError(f"--size must be a side or WIDTHxHEIGHT, such as 768x512, not '{text}'")
    return int(match[2] or match[1]), int(match[1])


def check_output(
    path: Path, suffixes: tuple[str, ...], overwrite: bool, *inputs: Path | None
) -> None:
    """Refuse an output before the work for it is done."""
    if not path.name.lower().endswith(suffixes):
        raise ValueError(f"'{path}' must end in {' or '.join(suffixes)}")
    if not path.exists():
        return
    if any(source and source.exists() and path.samefile(source) for source in inputs):
        raise ValueError(f"'{path}' is both an input and an output")
    if not overwrite:
        raise FileExistsError(f"'{path}' exists already; pass --overwrite to replace it")
