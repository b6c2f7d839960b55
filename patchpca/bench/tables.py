"""Benchmark results as Markdown tables: the pieces, and what a run prints for each case."""

from collections.abc import Iterable, Sequence
from typing import Any

Row = dict[str, Any]
Results = dict[str, Any]


def median(row: Row) -> float:
    return row["seconds"][1]


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def milliseconds(row: Row) -> str:
    return figure(median(row) * 1e3)


def megapixels_a_second(row: Row) -> float:
    return row["pixels"] / median(row) / 1e6


def megabytes(row: Row) -> str:
    return "" if row["memory"] is None else f"{row['memory'] / 1e6:,.0f}"


def decibels(row: Row) -> str:
    return f"{row['psnr']:.2f}" if row["psnr"] else ""


def share_of_peak(row: Row, results: Results) -> str:
    if not row["multiply_adds"]:
        return ""
    peak = results["tensor_peak" if row["tensor_cores"] else "peak"]
    return f"{row['multiply_adds'] * row['pixels'] / median(row) / peak:.0%}"


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    """A table without its empty columns."""
    columns = [column for column in zip(header, *lines, strict=True) if any(column[1:])]
    widths = [max(3, *map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True) if columns else [()]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |"
        for line in (head, ["-" * width for width in widths], *body)
    )


def hardware(results: Results) -> str:
    environment, on_gpu = results["environment"], results["device"] == "cuda"
    peak = f"{2 * results['peak'] / 1e9:,.0f} GFLOP/s in float32"
    if on_gpu:
        peak += f" and {2 * results['tensor_peak'] / 1e9:,.0f} in float16 on tensor cores"
    name = environment["gpu" if on_gpu else "cpu"]
    return f"Measured on {name} with torch {environment['torch']}. Its peak was {peak}."


def listing(rows: list[Row], results: Results) -> str:
    """Every contender of one case. A ratio says how many times faster than that peer it is."""
    peers = [row for row in rows if row["peer"]]
    header = ["contender", "ms", "MP/s", "peak MB", "of peak", "dB"]
    return markdown(
        header + [f"× {peer['name']}" for peer in peers],
        (
            [
                f"*{row['name']}*" if row["peer"] else row["name"],
                milliseconds(row),
                figure(megapixels_a_second(row)),
                megabytes(row),
                share_of_peak(row, results),
                decibels(row),
                *("" if row["peer"] else figure(median(peer) / median(row)) for peer in peers),
            ]
            for row in rows
        ),
    )


def comparison(rows: list[Row], others: dict[str, Row]) -> str:
    """This checkout ("here") beside another ("there"), whose rows are given by name."""
    pairs = [(row, others[row["name"]]) for row in rows if row["name"] in others]
    units = {"ms": milliseconds, "MB": megabytes, "dB": decibels}
    header = [f"{unit} {where}" for unit in units for where in ("here", "there")]
    return markdown(
        ["contender", "times faster", *header],
        (
            [
                here["name"],
                f"{median(there) / median(here):.2f}",
                *(show(row) for show in units.values() for row in (here, there)),
            ]
            for here, there in pairs
        ),
    )
