"""HSA_NO_SCRATCH_RECLAIM, which ROCm reads when a process first uses a GPU."""

import os
import subprocess
import sys

import pytest

from batchgen.measure.doctor import describe_environment
from batchgen.process.spawning import spawn

NAME = "HSA_NO_SCRATCH_RECLAIM"
# Ends the process at torch's import, which comes before any use of a GPU.
REPORT_AT_TORCH = f"""
import os, sys
def report(event, arguments):
    if event == "import" and arguments[0] == "torch":
        print(os.environ.get("{NAME}"), flush=True)
        os._exit(0)
sys.addaudithook(report)
"""


def value_at_torch_import(program, **variables):
    """In a process that inherits no value, like one in a container with a clean environment."""
    environment = {name: value for name, value in os.environ.items() if name != NAME} | variables
    command = [sys.executable, "-c", REPORT_AT_TORCH + program]
    return subprocess.check_output(command, env=environment, text=True).strip()


@pytest.mark.parametrize(
    "program",
    [
        "from batchgen.cli import main; main(['doctor'])",
        "from batchgen.cli import main; main(['bench', '--model=any'])",
        "import batchgen.runtime.prepare",
        "import batchgen.distributed.follower",
    ],
    ids=["doctor", "bench", "an engine", "another rank"],
)
def test_scratch_reclaim_is_off_before_torch_is_imported(program):
    assert value_at_torch_import(program) == "1"


def test_the_user_s_own_value_is_kept():
    assert value_at_torch_import("import batchgen.distributed.follower", **{NAME: "0"}) == "0"


def test_a_child_sets_it_even_if_the_api_s_caller_has_cleared_it(tmp_path, monkeypatch):
    source = f"import os\ndef main(line): line.send(os.environ.get('{NAME}'))"
    (tmp_path / "reporter.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv(NAME)
    process, line = spawn("reporter")
    assert (line.recv(), process.wait()) == ("1", 0)


def test_doctor_s_report_shows_it(monkeypatch):
    monkeypatch.setenv(NAME, "0")
    assert f"{NAME}=0" in describe_environment()
