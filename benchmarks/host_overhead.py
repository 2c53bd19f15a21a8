"""Measure the host's time for each engine step, with a device that answers at once.

    python benchmarks/host_overhead.py --slots 1024

Requests finish and are replaced throughout, and the draft budget is at work.
"""

import json
import time
from dataclasses import replace
from itertools import count

import click
import numpy as np
import torch

from batchgen.config import Sampling, SpeedSettings
from batchgen.device.memory import plan_batch
from batchgen.engine.loop import Engine
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from instant_runner import END, VOCAB, InstantRunner

PROMPT = 256
WARM_UP_STEPS, STEPS = 800, 1000


@click.command(help=__doc__)
@click.option("--slots", default=1024, show_default=True)
def main(slots: int) -> None:
    speed = SpeedSettings(max_num_seqs=slots, max_num_batched_tokens=8 * slots)
    capacity = plan_batch(speed, torch.device("cuda"), 8192, graphs=True, page_peek=0)
    # Room for typical requests, far from that for the longest, so admission needs its forecast.
    capacity = replace(capacity, pages=80 * slots)
    runner, random, rows = InstantRunner(capacity, lead=1), np.random.default_rng(1), count()
    engine, seconds = Engine(runner, capacity, StopRules((END,), (), str)), []
    running = []
    for _ in range(WARM_UP_STEPS + STEPS):
        started, runner.seconds = time.perf_counter(), 0.0
        while engine.has_room:
            row, prompt = next(rows), random.integers(20, VOCAB, PROMPT, np.int32)
            engine.add(Request(row, 0, prompt, 8192 - PROMPT, Sampling(), key=row))
        engine.step()
        seconds.append(time.perf_counter() - started - runner.seconds)
        running.append(runner.requests)
    steady = 1000 * np.array(seconds[WARM_UP_STEPS:])
    figures = {"mean_ms": steady.mean(), "p99_ms": np.percentile(steady, 99)}
    figures["requests"] = np.mean(running[WARM_UP_STEPS:])
    figures["tokens_per_step"] = (engine.record.summary() or {})["tokens_per_step"]
    click.echo(json.dumps({"slots": slots} | {k: round(float(v), 2) for k, v in figures.items()}))


if __name__ == "__main__":
    main()
