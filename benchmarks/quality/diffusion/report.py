"""Markdown tables and figures."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from benchmarks.quality.diffusion.measures import unit
from patchpca import files
from patchpca.bench.tables import markdown
from patchpca.diffusion.sheets import contact_sheet


def spread(values: Tensor) -> str:
    return f"{values.mean():.3f} ± {values.std():.3f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(markdown(header, [list(map(str, row)) for row in rows]))


def draw(path: Path, columns: dict[str, Tensor], rows: int = 4) -> None:
    """One labelled column for each batch of images from −1 to 1."""
    rows = min(rows, *map(len, columns.values()))
    tiles = [(label, unit(batch[row])) for row in range(rows) for label, batch in columns.items()]
    files.write_picture(path, contact_sheet(tiles, len(columns), side=96), overwrite=True)
    print(f"\nFigure: {path}")
