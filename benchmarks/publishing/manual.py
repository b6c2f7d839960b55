"""The small tables of docs/benchmarks.md. Each answers one question from the saved results."""

from collections.abc import Callable

from patchpca.bench import tables
from patchpca.bench.tables import Results, Row, figure, markdown, median, milliseconds
from patchpca.bench.workloads import ESTIMATED, GIVEN, QUALITIES, UINT8

FLOAT32_RGB_BYTES = 12


def _cases(results: Results, *prefixes: str) -> dict[str, dict[str, Row]]:
    """The rows of the cases that begin with a prefix, by case and by name."""
    cases: dict[str, dict[str, Row]] = {}
    for row in results["rows"]:
        if row["case"].startswith(prefixes) and "valid" not in row["case"]:
            cases.setdefault(row["case"], {})[row["name"]] = row
    return cases


def photo_rows(results: Results) -> dict[str, Row]:
    """The case on which every denoiser competes."""
    return next(iter(_cases(results, "denoise").values()))


def denoisers(results: Results) -> list[Row]:
    """The three qualities, then the other libraries from the fastest."""
    rows = photo_rows(results)
    peers = [row for name, row in rows.items() if row["peer"] and name != "eager reference"]
    return [*(rows[quality] for quality in QUALITIES), *sorted(peers, key=median)]


def calls(results: Results) -> str:
    rows = photo_rows(results)
    return markdown(
        ("quality", "σ given, ms", "σ estimated, ms", "uint8 (H, W, 3) with σ given, ms"),
        (
            [f'`"{quality}"`']
            + [
                milliseconds(rows[quality + way]) if quality + way in rows else ""
                for way in (GIVEN, ESTIMATED, UINT8)
            ]
            for quality in QUALITIES
        ),
    )


def peers(results: Results) -> str:
    default = median(photo_rows(results)["balanced"])
    return markdown(
        ("denoiser", 'time, as a multiple of `"balanced"`', "PSNR, dB"),
        (
            (
                row["name"] if row["peer"] else f'`"{row["name"]}"`',
                figure(median(row) / default),
                tables.decibels(row),
            )
            for row in denoisers(results)
        ),
    )


def sizes(results: Results) -> str:
    _, *cases = _cases(results, "denoise").values()
    return markdown(
        ("width × height", "ms", "megapixels a second", "memory, as a multiple of the image"),
        (
            (
                row["name"].removeprefix("balanced, "),
                milliseconds(row),
                figure(tables.megapixels_a_second(row)),
                f"{row['memory'] / row['pixels'] / FLOAT32_RGB_BYTES:.2f}" if row["memory"] else "",
            )
            for rows in cases
            for row in rows.values()
        ),
    )


def paper(results: Results) -> str:
    def speedup(rows: dict[str, Row], peer: str) -> str:
        times = [median(row) for name, row in rows.items() if name.endswith(peer)]
        return f"{figure(min(times) / median(rows['auto']))}×" if times else ""

    rivals = ("unfold/fold", "conv2d", "torch.fft")
    return markdown(
        ("operator, patch size and images", "ms", *(f"against {name}" for name in rivals)),
        (
            (case, milliseconds(rows["auto"]), *(speedup(rows, name) for name in rivals))
            for case, rows in _cases(results, "stencil", "shrink").items()
            if any(row["peer"] for row in rows.values())
        ),
    )


def efficiency(results: Results) -> str:
    """Only for images large enough that the kernel is most of the call."""
    cpu, gpu = ("auto", *QUALITIES), ("cuda", "triton", *QUALITIES)
    return markdown(
        ("call", "multiply-adds a pixel", "share of the peak"),
        (
            (
                case if name == "auto" else f'{case}, `"{name}"`',
                figure(row["multiply_adds"]),
                tables.share_of_peak(row, results),
            )
            for case, rows in _cases(results, "").items()
            for name, row in rows.items()
            if name in (cpu if results["device"] == "cpu" else gpu)
            and row["multiply_adds"]
            and 10**6 <= row["pixels"] < 10**7
        ),
    )


def summary(results: Results) -> str:
    return "\n\n".join(table(results) for table in (tables.hardware, calls, peers, paper))


TABLES: dict[str, Callable[[Results], str]] = {
    table.__name__: table
    for table in (tables.hardware, calls, peers, sizes, paper, efficiency, summary)
}
