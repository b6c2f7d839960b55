"""One step of the GPU report. It needs no network, and ends within five minutes.

    python -m benchmarks.gpu_report validate|time|test FOLDER [--rehearse] [ARGUMENT ...]

Each step builds the native modules in this checkout if they are out of date, prints as it goes, and
writes its results into FOLDER. Further arguments go to `patchpca validate` or to pytest.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
SECONDS = 270
# How long an interrupted step has to write its results.
GRACE_SECONDS = 20
OUT_OF_TIME = 124

BUILD = ["setup.py", "--quiet", "build_ext", "--inplace"]
FIND_GPU = ["-c", "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"]


def gpu_test_files() -> list[str]:
    """Only these are collected, since other tests import libraries that may be missing."""
    return [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        # The cases of test_backends.py are those of the validate step.
        if "pytest.mark.gpu" in path.read_text("utf-8") and path.name != "test_backends.py"
    ]


def command(step: str, folder: Path, rehearse: bool) -> list[str]:
    if step == "validate":
        few = ["--backend=simd", "--operator=stencil"] if rehearse else []
        return ["-m", "patchpca", "validate", f"--json={folder / 'validation.json'}", *few]
    if step == "time":
        tiny = ["--device=cpu", "--size=32x32", "--brief", "--seconds=0.01"]
        options = tiny if rehearse else ["--device=cuda", "--seconds=0.3"]
        options.append(f"--save={folder / 'gpu.json'}")
        return ["-m", "pytest", "benchmarks/speed", "-q", "--benchmark-quiet", *options]
    report = f"--junitxml={folder / 'tests.xml'}"
    return ["-m", "pytest", "-v", "-m", "gpu", report, *gpu_test_files()]


def run_python(arguments: list[str], deadline: float) -> int:
    """The exit status. At the deadline it is interrupted as by Ctrl-C, and later killed."""
    search_path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": search_path}
    with subprocess.Popen([sys.executable, "-u", *arguments], cwd=ROOT, env=environment) as process:
        try:
            return process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
        try:
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
    print("Out of time. What was compiled is kept, so a second run gets further.", flush=True)
    return OUT_OF_TIME


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("step", choices=("validate", "time", "test"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, at a tiny size")
    args, further = parser.parse_known_args()

    deadline = time.monotonic() + SECONDS
    if not args.rehearse and (no_gpu := run_python(FIND_GPU, deadline)):
        return no_gpu
    args.folder.mkdir(parents=True, exist_ok=True)
    print("Building the native modules if they are out of date", flush=True)
    built = run_python(BUILD, deadline)
    if built == OUT_OF_TIME:
        return built
    # After a failed build, Triton can still be checked.
    step = command(args.step, args.folder.resolve(), args.rehearse)
    return run_python([*step, *further], deadline) or built


if __name__ == "__main__":
    sys.exit(main())
