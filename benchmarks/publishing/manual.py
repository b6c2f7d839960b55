"""The small tables of docs/benchmarks.md. Each answers one question from the saved results."""

from benchmarks.speed.grid import HARDER
from patchpca.bench import tables
from patchpca.bench.tables import Results, Row, figure, hardware, markdown, median, milliseconds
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
    peers = [row for row in rows.values() if row["peer"]]
    return [*(rows[quality] for quality in QUALITIES), *sorted(peers, key=median)]


def calls(results: Results) -> str:
    times = {name: milliseconds(row) for name, row in photo_rows(results).items()}
    ways = {GIVEN: "σ given", ESTIMATED: "σ estimated", UINT8: "uint8 (H, W, 3) with σ given"}
    return markdown(
        ("quality", *(f"{title}, ms" for title in ways.values())),
        ((f'`"{one}"`', *(times.get(one + way, "") for way in ways)) for one in QUALITIES),
    )


def peers(results: Results) -> str:
    lines, default = [], median(photo_rows(results)["balanced"])
    for row in denoisers(results):
        name = row["name"] if row["peer"] else f'`"{row["name"]}"`'
        lines.append((name, figure(median(row) / default), tables.decibels(row)))
    return markdown(("denoiser", 'time, as a multiple of `"balanced"`', "PSNR, dB"), lines)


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


def harder(results: Results) -> str:
    lines = []
    for case, rows in _cases(results, HARDER).items():
        size, plain = case.partition(", ")[2], median(next(iter(rows.values())))
        for name, row in rows.items():
            lines.append((size, name, milliseconds(row), figure(median(row) / plain)))
    return markdown(("images", "input", "ms", "as a multiple of the plain call"), lines)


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
    lines = []
    for row in results["rows"]:
        if row["name"] in ("auto", *QUALITIES) and row["multiply_adds"] and row["pixels"] > 10**6:
            call = row["case"] + f', `"{row["name"]}"`' * (row["name"] != "auto")
            lines.append((call, figure(row["multiply_adds"]), tables.share_of_peak(row, results)))
    return markdown(("call", "multiply-adds a pixel", "share of the peak"), lines)


def summary(results: Results) -> str:
    return "\n\n".join(table(results) for table in (hardware, calls, peers, paper))
