"""Benchmark results as a Markdown table."""

from typing import Any

Results = dict[str, Any]

_HEADER = (
    "case",
    "contender",
    "ms",
    "MP/s",
    "peak MB",
    "of peak",
    "dB",
    "times faster than each peer",
)


def median(row: dict[str, Any]) -> float:
    return row["seconds"][1]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def render(results: Results) -> str:
    environment, rows = results["environment"], results["rows"]
    lines = [_HEADER]
    for case in dict.fromkeys(row["case"] for row in rows):
        contenders = [row for row in rows if row["case"] == case]
        peers = [row for row in contenders if row["peer"]]
        for row in contenders:
            seconds = median(row)
            peak = results["tensor_peak" if row["tensor_cores"] else "peak"]
            work = row["multiply_adds"]
            ratios = ", ".join(
                f"{peer['name']} {_figure(median(peer) / seconds)}" for peer in peers
            )
            lines.append(
                (
                    case if row is contenders[0] else "",
                    f"*{row['name']}*" if row["peer"] else row["name"],
                    _figure(seconds * 1e3),
                    _figure(row["pixels"] / seconds / 1e6),
                    "" if row["memory"] is None else f"{row['memory'] / 1e6:,.0f}",
                    f"{work * row['pixels'] / seconds / peak:.0%}" if work else "",
                    f"{row['psnr']:.2f}" if row["psnr"] else "",
                    "" if row["peer"] else ratios,
                )
            )
    widths = [max(len(line[i]) for line in lines) for i in range(len(_HEADER) - 1)] + [0]
    lines.insert(1, tuple("-" * max(width, 3) for width in widths))
    table = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]

    peak = f"{2 * results['peak'] / 1e9:,.0f} GFLOP/s in float32"
    if results["device"] == "cuda":
        peak += f", {2 * results['tensor_peak'] / 1e9:,.0f} on tensor cores"
    hardware = environment["gpu" if results["device"] == "cuda" else "cpu"]
    return "\n".join(
        [f"{hardware}, torch {environment['torch']}. Measured peak: {peak}.", "", *table]
    )
