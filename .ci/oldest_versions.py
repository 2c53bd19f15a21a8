"""Prints pyproject.toml's dependencies, pinned to the oldest versions that it allows.

torch is left out: its wheels are gigabytes, and a cluster brings its own.
"""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    name, floor = requirement.split(">=")
    if name != "torch":
        print(f"{name}=={floor}")
