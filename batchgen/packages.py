"""Which copy of each dependency Python will import, and whether it is new enough.

This runs before any dependency is imported, so it uses the standard library alone. It reads the
names of .dist-info folders, since importlib.metadata would slow down every command.
"""

import logging
import os
import re
import site
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from batchgen.errors import Refusal

log = logging.getLogger(__name__)

# The oldest versions that work, as in pyproject.toml.
FLOORS = {
    "click": "8.2",
    "datasets": "4.7",
    "duckdb": "1.4",
    "huggingface-hub": "1.5",
    "jinja2": "3.1",
    "llguidance": "1.7",
    "msgspec": "0.19",
    "numpy": "1.26",
    "protobuf": "4.25",
    "psutil": "5.9.4",
    "pyarrow": "21",
    "pyyaml": "6",
    "rensa": "0.5",
    "safetensors": "0.8",
    "sentencepiece": "0.2",
    "torch": "2.10",
    "tqdm": "4.66.3",
    "transformers": "5.17",
    "triton": "3.6",
}
MODULES = {"huggingface-hub": "huggingface_hub", "protobuf": "google.protobuf", "pyyaml": "yaml"}
# Only some jobs import these.
OPTIONAL = (
    *("datasets", "duckdb", "llguidance", "msgspec", "protobuf", "rensa", "sentencepiece"),
    "triton",
)
# A command that only reads an output works without these.
FOR_MODELS = ("huggingface-hub", "safetensors", "torch", "transformers")


class Installed(NamedTuple):
    version: str | None  # None if it can't be told without an import
    folder: Path  # the entry of sys.path that holds it


def prefer_virtual_environment() -> None:
    """Move another installation's site-packages from PYTHONPATH to after this environment's own.

    LUMI's images put theirs on PYTHONPATH, where it hides every upgrade that pip has made in a
    virtual environment. Other entries of PYTHONPATH keep their rank, and so does the site's torch.
    """
    if sys.prefix == sys.base_prefix or not (listed := os.environ.get("PYTHONPATH")):
        return
    own = [folder for folder in site.getsitepackages([sys.prefix]) if folder in sys.path]
    entries = [os.path.abspath(entry) for entry in listed.split(os.pathsep)]  # noqa: PTH100
    if not own or (_holds_torch(own) and _holds_torch(entries)):
        return
    names = ("site-packages", "dist-packages")
    foreign = {entry for entry in entries if Path(entry).name in names} - set(own)
    end = max(map(sys.path.index, own)) + 1
    sys.path[:end] = sorted(sys.path[:end], key=lambda entry: entry in foreign)


def _holds_torch(folders: list[str]) -> bool:
    return any(os.path.isdir(Path(folder, "torch")) for folder in folders)  # noqa: PTH112


def find_installed(name: str) -> Installed | None:
    """The copy of a package that has been imported, or else the one that would be."""
    module = MODULES.get(name, name)
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return None
    # Without an origin it is just a folder of that name.
    if spec is None or spec.origin is None:
        return None
    source = Path(spec.origin)
    folder = source.parents[module.count(".") + (spec.submodule_search_locations is not None)]
    return Installed(_recorded_version(name, folder) or _written_version(source), folder)


def _recorded_version(name: str, folder: Path) -> str | None:
    pattern = rf"^{name.replace('-', '[-_]')}-(\d[^-\n]*).*\.(?:dist|egg)-info$"
    # `pip install --target --upgrade` leaves the earlier version's folder too.
    return max(re.findall(pattern, _listing(folder), re.I | re.M), key=_release, default=None)


@cache
def _listing(folder: Path) -> str:
    try:
        return "\n".join(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return ""


def _written_version(source: Path) -> str | None:
    """For a checkout, and for ROCm's Triton, which is installed under another name."""
    try:
        text = source.read_text(errors="replace")
    except OSError:
        return None
    match = re.search(r"^__version__ = ['\"](\d[^'\"]*)", text, re.M)
    return match[1] if match else None


def _release(version: str) -> list[int]:
    """The leading numbers, so that a site's build such as 2.10.0a0+rocm counts as 2.10.0."""
    return [int(number) for number in re.split(r"[^\d.]", version)[0].split(".") if number]


def _complaint(name: str, needed: bool) -> str | None:
    floor, found = FLOORS[name], find_installed(name)
    remedy = f"Install it with: {sys.executable} -m pip install '{name}>={floor}'"
    if name in ("torch", "triton"):
        remedy = "On a cluster, load a newer module or image: pip's torch and Triton lack ROCm."
    if found is None:
        return f"{name} is missing, and batchgen needs {floor} or later. {remedy}" * needed or None
    if found.version is None or _release(found.version) >= _release(floor):
        return None
    listed = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if found.folder in (Path(entry).absolute() for entry in listed):
        remedy += (
            f"\nThat folder is on PYTHONPATH. If a newer {name} is installed already, put its "
            "folder first there."
        )
    return (
        f"{name} {found.version} in {found.folder} is too old: batchgen needs {floor} or later. "
        + remedy
    )


def require(name: str) -> None:
    """Refuse to go on without a usable copy of this package."""
    if complaint := _complaint(name, needed=True):
        raise Refusal(complaint)


def check_packages(with_model: bool) -> None:
    """Refuse, naming each package that is too old. `with_model` is for commands that open one."""
    names = [n for n in FLOORS if n not in OPTIONAL and (with_model or n not in FOR_MODELS)]
    if complaints := [text for name in names if (text := _complaint(name, needed=with_model))]:
        raise Refusal("\n".join(complaints))
    for name in OPTIONAL if with_model else ():
        if complaint := _complaint(name, needed=False):
            log.warning("Some jobs will fail: %s", complaint)
