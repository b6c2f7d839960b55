"""Benchmark results as Markdown tables and as JSON."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from patchpca.support.atomic import atomic_path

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
    return figure(row["memory"] / 1e6) if row.get("memory") else ""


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
    if not columns:
        return ""
    widths = [max(3, *map(len, column)) for column in columns]
    head, *body = zip(*columns, strict=True)
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |"
        for line in (head, ["-" * width for width in widths], *body)
    )


def hardware(results: Results) -> str:
    environment, on_gpu = results["environment"], results["device"] == "cuda"
    peak = f"{2 * results['peak'] / 1e9:,.0f} GFLOP/s in float32"
    if on_gpu:
        peak += f" and {2 * results['tensor_peak'] / 1e9:,.0f} in float16 on tensor cores"
    if bandwidth := results.get("bandwidth"):
        peak += f", and its bandwidth {bandwidth / 1e9:,.0f} GB/s"
    name = environment["gpu" if on_gpu else "cpu"]
    return f"Measured on {name} with torch {environment['torch']}. Its peak was {peak}."


def listing(rows: list[Row], results: Results) -> str:
    """Every contender of one case, with the peers in italics."""
    return markdown(
        (rows[0]["case"], "ms", "× first", "MP/s", "of peak", "of bandwidth", "dB", "peak MB"),
        (
            (
                f"*{row['name']}*" if row["peer"] else row["name"],
                milliseconds(row),
                figure(median(row) / median(rows[0])),
                figure(megapixels_a_second(row)),
                share_of_peak(row, results),
                f"{row['bytes'] / median(row) / results['bandwidth']:.1%}" if row["bytes"] else "",
                decibels(row),
                megabytes(row),
            )
            for row in rows
        ),
    )


def kernels(rows: list[Row], slowest: int = 4) -> str:
    """Each call's time on the host and on the device, and under it its slowest kernels."""
    lines = []
    for row in rows:
        total = {key: sum(one[key] for one in row["kernels"]) for key in ("launches", "seconds")}
        parts = [(f"  {one['name'][:48]}", "", one) for one in row["kernels"][:slowest]]
        for name, host, part in (row["name"], figure(row["host_seconds"] * 1e3), total), *parts:
            lines.append((name, host, figure(part["seconds"] * 1e3), f"{part['launches']:g}"))
    return markdown((rows[0]["case"], "host ms", "device ms", "launches"), lines)


def save(results: Results, path: Path) -> None:
    text = json.dumps(results, ensure_ascii=False).replace('{"case":', '\n{"case":')  # a row a line
    with atomic_path(path) as partial:
        partial.write_text(text + "\n", "utf-8")
