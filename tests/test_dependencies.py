"""Old, hidden and missing dependencies, in the layouts that clusters have."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest

from batchgen import Refusal, packages
from command import ROOT, invoke, refused, run_arguments

SITE_PACKAGES = Path("lib", f"python3.{sys.version_info.minor}", "site-packages")
CHECKOUT = f"{ROOT}:{ROOT}/kernels"


def install(folder, name, version, recorded=True):
    """A stand-in that fails when it is imported, as an old package would sooner or later."""
    (folder / name).mkdir(parents=True)
    written = "" if recorded else f"__version__ = '{version}'\n"
    (folder / name / "__init__.py").write_text(f"{written}raise ImportError('old {name}')")
    if recorded:
        (folder / f"{name}-{version}.dist-info").mkdir()
    return folder


def python(*arguments, path, program=sys.executable):
    environment = os.environ | {"PYTHONPATH": f"{path}:{CHECKOUT}"}
    command = [program, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_floors_that_are_checked_are_those_of_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["triton"]
    assert dict(r.partition(";")[0].split(">=") for r in requirements) == packages.FLOORS


@pytest.mark.parametrize("recorded", [True, False])
def test_an_old_package_is_named_by_the_command_and_from_python(tmp_path, recorded):
    install(tmp_path, "transformers", "4.57.1", recorded)
    install(tmp_path, "pyarrow", "9.0.0", recorded)
    command = python("-m", "batchgen", "run", "--input=x", path=tmp_path)
    assert command.returncode == 2 and "Traceback" not in command.stderr
    call = "import batchgen\ntry: batchgen.run('x')\nexcept batchgen.Refusal as e: print(e)"
    for message in (command.stderr, python("-c", call, path=tmp_path).stdout):
        assert f"transformers 4.57.1 in {tmp_path} is too old" in message
        assert f"pyarrow 9.0.0 in {tmp_path} is too old" in message
        assert "pip install 'transformers>=5.17'" in message and "PYTHONPATH" in message


def test_an_old_click_is_named_before_it_is_imported(tmp_path):
    done = python("-m", "batchgen", "--help", path=install(tmp_path, "click", "8.1.8"))
    assert done.returncode == 2 and done.stderr.startswith(f"Error: click 8.1.8 in {tmp_path} is")


def test_a_site_s_own_build_of_the_oldest_version_is_accepted(tmp_path):
    install(tmp_path, "torch", "2.10.0a0+rocm7.0.git1")
    done = python("-c", "import batchgen; batchgen.check_packages(True)", path=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def test_only_what_needs_a_package_is_refused_without_it(tiny, prompts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    monkeypatch.setitem(packages.FLOORS, "datasets", "99")
    assert "llguidance is missing" in refused(tiny, prompts, tmp_path, "--choice=a")
    assert "needs 99 or later" in invoke(*run_arguments(tiny, prompts, tmp_path)).stderr
    monkeypatch.setitem(packages.FLOORS, "torch", "99")
    invoke("status", tmp_path)
    with pytest.raises(Refusal, match="load a newer module or image"):
        packages.check_packages(with_model=True)


@pytest.mark.parametrize(
    ("listed", "own_torch", "from_environment"),
    [
        (SITE_PACKAGES, False, True),
        ("overlay", False, False),
        # The environment's torch is then probably PyPI's, which has no ROCm.
        (SITE_PACKAGES, True, False),
    ],
)
def test_a_virtual_environment_outranks_only_an_image_s_site_packages(
    tmp_path, listed, own_torch, from_environment
):
    venv.create(tmp_path / "env", symlinks=True)
    own, image = tmp_path / "env" / SITE_PACKAGES, tmp_path / "opt" / listed
    for folder in (own, image):
        install(folder, "transformers", "5.17.0")
    for folder in (image, own)[: 1 + own_torch]:
        install(folder, "torch", "2.10.0")
    code = "from batchgen.packages import *; print(find_installed('transformers').folder)"
    code += "; print(find_installed('torch').folder)"
    done = python("-c", code, path=image, program=tmp_path / "env/bin/python")
    assert done.stdout.split() == [str(own if from_environment else image), str(image)]


@pytest.mark.slow
def test_the_documented_install_works_in_an_image_like_lumi_s(tiny, prompts, tmp_path):
    """The image has torch and an old transformers, and pip put a new one in the environment."""
    venv.create(tmp_path / "env", symlinks=True)
    image = install(tmp_path / "opt/venv" / SITE_PACKAGES, "transformers", "4.57.1")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        folder = tmp_path / "env" / SITE_PACKAGES if entry.match("transformers*") else image
        (folder / entry.name).symlink_to(entry)
    tools = {
        "singularity": "shift; while [[ $1 == --bind ]]; do shift 2; done\n"
        f'SINGULARITY_CONTAINER=$1 PATH=/nonexistent PYTHONPATH={image}:{CHECKOUT} exec "${{@:2}}"',
        "sbatch": '[[ $1 == --parsable ]] && echo 8 || SLURM_JOB_ID=7 exec bash "${@: -1}"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
        **dict.fromkeys(("module", "squeue", "scancel"), ":"),
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    command = (
        "singularity exec lumi.sif env/bin/python -m batchgen submit --site=lumi --account=a "
        f"--nodes=1 --time=9 --model={tiny} --input={prompts} --output=out --max-tokens=4 "
        "--kernels=torch | sh"
    )
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    done = subprocess.run(
        command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert "the output is complete" in done.stdout, done.stderr
    invoke("verify", tmp_path / "out")
