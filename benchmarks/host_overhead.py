"""Measure the host's CPU time for each engine step, with a device that answers at once.

    python benchmarks/host_overhead.py --slots 1024
    python benchmarks/host_overhead.py --slots 1024 --beside ../other-checkout

Requests finish and are replaced throughout, and the draft budget is at work. With --beside, each
checkout runs its own copy of this script in a process. The two take short turns, so that
whatever else loads the machine slows both alike.
"""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from itertools import count
from pathlib import Path

import click
import numpy as np
import torch

import batchgen
from batchgen.device.memory import plan_capacity
from batchgen.engine.engine import Engine
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.settings import Sampling, SpeedSettings
from instant_runner import END, VOCAB, InstantRunner

PROMPT = 256
WARM_UP_STEPS, STEPS, TURN_STEPS = 800, 1000, 25

Figures = dict[str, float]


class Workload:
    """An engine whose queue is kept full."""

    def __init__(self, slots: int) -> None:
        speed = SpeedSettings(max_num_seqs=slots, max_num_batched_tokens=8 * slots)
        capacity = plan_capacity(speed, torch.device("cuda"), 8192, graphs=True)
        # Room for typical requests, far from that for the longest, so admission needs its forecast.
        capacity = replace(capacity, pages=80 * slots)
        self._runner = InstantRunner(capacity, steps_ahead=1)
        self._engine = Engine(self._runner, capacity, StopRules((END,), (), str))
        # A small pool holds fewer tokens than the context.
        self._max_tokens = capacity.width - PROMPT
        self._random, self._rows = np.random.default_rng(1), count()
        self._seconds: list[float] = []
        self._running: list[int] = []

    @property
    def steps_left(self) -> int:
        return WARM_UP_STEPS + STEPS - len(self._seconds)

    def run(self, steps: int) -> None:
        engine, runner = self._engine, self._runner
        for _ in range(steps):
            started, runner.seconds = time.thread_time(), 0.0
            while engine.has_room:
                row, prompt = next(self._rows), self._random.integers(20, VOCAB, PROMPT, np.int32)
                engine.add(Request(row, 0, prompt, self._max_tokens, Sampling(), key=row))
            engine.step()
            self._seconds.append(time.thread_time() - started - runner.seconds)
            self._running.append(runner.requests)

    def figures(self) -> Figures:
        steady = 1000 * np.array(self._seconds[WARM_UP_STEPS:])
        figures = {"mean_ms": steady.mean(), "p99_ms": np.percentile(steady, 99)}
        figures["requests"] = np.mean(self._running[WARM_UP_STEPS:])
        figures["tokens_per_step"] = (self._engine.draft_stats.summary() or {})["tokens_per_step"]
        figures["preemptions"] = self._engine.preemptions
        return {name: round(float(value), 3) for name, value in figures.items()}


def take_turns(workload: Workload) -> None:
    """Run the number of steps on each line of the input, and answer when they are done."""
    click.echo(Path(batchgen.__file__).parents[1])
    for line in sys.stdin:
        workload.run(int(line))
        click.echo("done")


def side_by_side(slots: int, checkouts: list[Path]) -> list[Figures]:
    with ExitStack() as stack:
        sides = [stack.enter_context(_start_side(slots, checkout)) for checkout in checkouts]
        for side, checkout in zip(sides, checkouts, strict=True):
            # Without this check, a wrong folder would be measured as the installed package.
            if Path(_answer(side)) != checkout:
                raise click.ClickException(f"{checkout} is not a checkout of batchgen.")
        for _ in range((WARM_UP_STEPS + STEPS) // TURN_STEPS):
            for side in sides:
                print(TURN_STEPS, file=side.stdin, flush=True)
                _answer(side)
        return [json.loads(side.communicate()[0]) for side in sides]


def _start_side(slots: int, checkout: Path) -> subprocess.Popen[str]:
    return subprocess.Popen(
        [
            sys.executable,
            checkout / "benchmarks/host_overhead.py",
            "--slots",
            str(slots),
            "--turns",
        ],
        env=os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'kernels'}"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _answer(side: subprocess.Popen[str]) -> str:
    if side.stdout is None or not (line := side.stdout.readline()):
        raise click.ClickException("One of the two processes has failed.")
    return line.rstrip("\n")


@click.command(help=__doc__)
@click.option("--slots", default=1024, show_default=True)
@click.option(
    "--beside",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="Another checkout to compare with. The ratio is this one's mean over that one's.",
)
@click.option("--turns", is_flag=True, hidden=True)
def main(slots: int, beside: Path | None, turns: bool) -> None:
    if beside is not None:
        ours, theirs = side_by_side(slots, [Path(__file__).resolve().parents[1], beside])
        ratio = round(ours["mean_ms"] / theirs["mean_ms"], 3)
        click.echo(json.dumps({"this": ours, "beside": theirs, "ratio": ratio}))
        return
    workload = Workload(slots)
    if turns:
        take_turns(workload)
    else:
        workload.run(workload.steps_left)
    if workload.steps_left:
        sys.exit(1)  # The process that gave the turns has stopped, and says why.
    click.echo(json.dumps({"slots": slots} | workload.figures()))


if __name__ == "__main__":
    main()
