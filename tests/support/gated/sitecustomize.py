"""Holds a worker after a few tokens, for as long as the file `hold-STAGE` exists."""

import time
from pathlib import Path

from batchgen.job.worker import Worker

HELD_FROM_TOKENS = 50
step = Worker._step


def step_unless_held(worker):
    gate = Path(f"hold-{worker._folder.root.name}")
    if worker._engine.counts.tokens >= HELD_FROM_TOKENS and gate.exists():
        time.sleep(0.05)
        return []
    return step(worker)


Worker._step = step_unless_held
