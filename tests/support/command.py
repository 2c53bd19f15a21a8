"""Runs the real command, in this process or in a new one."""

import json
import pkgutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
from click.testing import CliRunner

from batchgen.cli import main
from batchgen.process.child import Link

SUPPORT = Path(__file__).parent
ROOT, FIXTURES = SUPPORT.parents[1], SUPPORT.parent / "fixtures"
PROMPTS = [
    "Name three rivers.",
    "la la la la la la la la la la la la la la la la",
    "Why?",
    "Rewrite this paragraph for a child: the tide rises twice a day.",
    "Rewrite this paragraph for a child: owls hunt at night.",
    "Grüße, 世界! {braces} $HOME {{ jinja }}",
]
DEFAULTS = ("--device", "cpu", "--dtype", "float32", "--max-tokens", 24, "--token-ids")


class InlineSupervisor:
    """Runs the engine in this process, which spares each test an import of torch."""

    def __init__(self, assignment, stop, idle=None):
        self.assignment, self.link = assignment, Link(stop, send=lambda message: None)

    def run(self):
        pkgutil.resolve_name(self.assignment.entry)(self.assignment, self.link)
        return []


def invoke(*arguments, code=0):
    with mock.patch("batchgen.runtime.run.Supervisor", InlineSupervisor):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def run_arguments(model, source, output, *flags):
    return ("run", "--model", model, "--input", source, "--output", output, *DEFAULTS, *flags)


def run(model, source, output, *flags):
    """The output's rows."""
    invoke(*run_arguments(model, source, output, *flags))
    return pq.read_table(output).to_pylist()


def refused(model, source, output, *flags, code=2):
    """The error message."""
    stderr = invoke(*run_arguments(model, source, output, *flags), code=code).stderr
    return stderr[stderr.index("Error: ") :]


def status(output):
    return json.loads(invoke("status", output, "--json").stdout)


def spawn(*arguments, **options):
    return subprocess.Popen([sys.executable, "-m", "batchgen", *map(str, arguments)], **options)


def ids(rows):
    return [row["completion_token_ids"] for row in rows]


def wait_for(condition, process=None, seconds=180):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = (asked := time.monotonic()) + seconds
    while not (value := condition()):
        assert process is None or process.poll() is None, "the process ended too soon"
        assert time.monotonic() < deadline, "the wait is not ending"
        # A costly condition must not take the processor from what it waits for.
        time.sleep(min(max(10 * (time.monotonic() - asked), 0.05), 0.5))
        asked = time.monotonic()
    return value
