"""Print the minimum versions that pyproject.toml declares, as exact requirements."""

import tomllib
from itertools import chain
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = (needs for name, needs in project["optional-dependencies"].items() if name != "dev")
for requirement in chain(project["dependencies"], *extras):
    if ">=" not in requirement:
        raise SystemExit(f"pyproject.toml gives no minimum version of {requirement}")
    print(requirement.replace(">=", "==", 1))
