"""Redraws the tables and the plot in the docs from the saved results.

A table goes between `<!-- cpu.json: NAME -->` and `<!-- end -->`, and `manual.NAME` draws it.
"""

import json
import re
from pathlib import Path

from benchmarks.publishing import manual
from patchpca.bench import tables

RESULTS = Path(__file__).parents[1] / "results"
DOCS = Path(__file__).parents[2] / "docs"
PLACE = re.compile(r"(<!-- (\w+\.json): (\w+) -->\n).*?(<!-- end -->)", re.S)


def saved(name: str) -> tables.Results:
    return json.loads((RESULTS / name).read_text("utf-8"))


def with_tables(page: str) -> str:
    def filled(place: re.Match[str]) -> str:
        begin, file, table, end = place.groups()
        if not (RESULTS / file).exists():
            return begin + end
        return f"{begin}{getattr(manual, table)(saved(file))}\n{end}"

    return PLACE.sub(filled, page)


def plot(results: tables.Results, path: Path) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import LogLocator

    rows = [row for row in manual.denoisers(results) if row["psnr"]]
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for row in rows:
        point = tables.megapixels_a_second(row), row["psnr"]
        axes.plot(*point, "o", color="tab:gray" if row["peer"] else "tab:red")
        label = row["name"].replace(" ", "\n", 1)
        # Ours go above their points and the others below, so that near neighbours stay legible.
        offset, side = ((0, -5), "top") if row["peer"] else ((0, 5), "bottom")
        axes.annotate(
            label, point, offset, textcoords="offset points", ha="center", va=side, size=9
        )
    axes.set(xscale="log", xlabel="megapixels a second", ylabel="PSNR in dB at σ = 25")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}")
    axes.minorticks_off()
    axes.set_title(f"{rows[0]['case']}, {results['environment']['cpu']}", fontsize=10)
    axes.margins(0.12, 0.18)
    figure.savefig(path, dpi=110)


def main() -> None:
    page = DOCS / "benchmarks.md"
    page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
    plot(saved("cpu.json"), DOCS / "images" / "quality-against-speed.png")


if __name__ == "__main__":
    main()
