"""Builds this checkout and runs half of its checks on a GPU, offline and within ten minutes.

"measure" runs `patchpca bench` and `validate`; "test" runs the GPU's tests, then the sanitizers.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A step is interrupted as by Ctrl-C, and then has a short while to write its results.
SECONDS, GRACE_SECONDS = 570, 15
BUILD = ["setup.py", "--quiet", "build_ext", "--inplace"]
FIND_GPU = ["-c", "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no GPU')"]


def steps(half: str, folder: Path) -> list[list[str]]:
    if half == "measure":
        bench = ["bench", "--device=cuda", "--size=3840x2160", f"--json={folder / 'gpu.json'}"]
        validate = ["validate", f"--json={folder / 'validation.json'}"]
        return [BUILD, ["-m", "patchpca", *bench], ["-m", "patchpca", *validate]]
    # Other test files import libraries that may be missing, and test_backends.py is `validate`.
    paths = sorted(one for one in ROOT.glob("tests/**/test_*.py") if one.stem != "test_backends")
    files = [str(path) for path in paths if "pytest.mark.gpu" in path.read_text("utf-8")]
    return [BUILD] + [
        ["-m", "pytest", "-v", "-m", "gpu", "-k", chosen, f"--junitxml={folder / name}", *files]
        for name, chosen in (("tests.xml", "not sanitizer"), ("sanitizers.xml", "sanitizer"))
    ]


def passes(step: list[str], deadline: float) -> bool:
    left, environment = deadline - time.monotonic(), os.environ | {"PYTHONPATH": str(ROOT)}
    limit = ["timeout", "--foreground", "--verbose", "--signal=INT", "-k", str(GRACE_SECONDS)]
    command = [*limit, f"{left:f}", sys.executable, "-u", *step]
    return left > 0.1 and subprocess.call(command, cwd=ROOT, env=environment) == 0


if __name__ == "__main__":
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("half", choices=("measure", "test"))
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if not passes(FIND_GPU, deadline):
        sys.exit(1)
    args.folder.mkdir(parents=True, exist_ok=True)
    # A failed step stops no other: after a failed build, Triton can still be checked.
    outcomes = [passes(step, deadline) for step in steps(args.half, args.folder.resolve())]
    sys.exit(not all(outcomes))
