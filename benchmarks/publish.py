"""Redraws the tables and the plot in the docs from the saved results."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks import tables

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"


def plot(results: tables.Results, path: Path) -> None:
    scored = [row for row in results["rows"] if row["psnr"]]
    rows = [row for row in scored if row["case"] == scored[0]["case"]]
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    for row in rows:
        ours = row["name"] in ("fast", "balanced", "best")
        if ours or (row["peer"] and row["name"] != "eager reference"):
            point = row["pixels"] / tables.median(row) / 1e6, row["psnr"]
            axes.plot(*point, "o", color="tab:red" if ours else "tab:gray")
            label = row["name"].replace(" ", "\n", 1)
            axes.annotate(label, point, (0, 6), textcoords="offset points", ha="center")
    axes.set(xscale="log", xlabel="megapixels a second", ylabel="PSNR in dB at σ = 25")
    axes.set_title(f"{rows[0]['case']}, {results['environment']['cpu']}", fontsize=10)
    axes.margins(0.15)
    figure.savefig(path, dpi=110)


def main() -> None:
    page = DOCS / "benchmarks.md"
    text = page.read_text("utf-8")
    for path in sorted(RESULTS.glob("*.json")):
        results = json.loads(path.read_text("utf-8"))
        begin, end = f"<!-- {path.name} -->", f"<!-- end of {path.name} -->"
        table = f"{begin}\n{tables.render(results)}\n{end}"
        text, count = re.subn(f"{begin}.*?{end}", lambda _, table=table: table, text, flags=re.S)
        if not count:
            raise SystemExit(f"{page} has no place marked {begin}")
        if path.stem == "cpu":
            plot(results, DOCS / "images" / "quality-against-speed.png")
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    main()
