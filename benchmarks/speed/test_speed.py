"""Times each case of the grid, then prints and saves it at once."""

from benchmarks.speed import checkout
from benchmarks.speed.memory import measured_row
from patchpca.bench import tables
from patchpca.bench.timing import TURNS, Contest


def test_speed(entries, benchmark, results, pytestconfig, capsys):
    contest = Contest(entries, pytestconfig.option.device, pytestconfig.option.seconds)
    benchmark.pedantic(contest.take_turns, rounds=TURNS)
    rows = benchmark.extra_info["contenders"] = list(map(measured_row, contest.contenders))
    with capsys.disabled():
        print("\n" if results["rows"] else f"\n{tables.hardware(results)}\n")
        print(tables.listing(rows, results) if rows else "", flush=True)
    results["rows"] += rows
    if pytestconfig.option.save:
        tables.save(results, pytestconfig.option.save)
    if contest.absent:
        absent, errors = zip(*contest.absent, strict=True)
        raise ExceptionGroup(f"could not run {', '.join(one.name for one in absent)}", errors)


def test_against(entries, benchmark, checkouts, pytestconfig, capsys):
    """Prints this checkout's figures ("here") beside the other's ("there")."""

    def everyone(step, *arguments):
        return [[side.run(step, one.name, *arguments) for side in checkouts] for one in entries]

    everyone(checkout.prepare, entries[0].case, pytestconfig.option)
    benchmark.pedantic(everyone, (checkout.take_turn,), rounds=TURNS)
    units = {"ms": tables.milliseconds, "MB": tables.megabytes, "dB": tables.decibels}
    header = [f"{unit} {where}" for unit in units for where in ("here", "there")]
    lines = [
        [here["name"], f"{tables.median(here) / tables.median(there):.2f}"]
        + [show(row) for show in units.values() for row in (here, there)]
        for here, there in everyone(checkout.finish)
    ]
    with capsys.disabled():
        print("\n\n" + tables.markdown([entries[0].case, "time here / there", *header], lines))
