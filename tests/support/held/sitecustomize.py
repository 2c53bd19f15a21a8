"""For a job that a test stops halfway: it waits there, since a fast machine would finish it."""

import time

from batchgen.job.worker import Worker

HELD_FROM_TOKENS = 400
step = Worker._step


def step_until_held(worker):
    if getattr(worker, "held", False):
        time.sleep(0.05)
        return []
    before = worker._engine.counts.tokens
    finished = step(worker)
    # A step that gave tokens and finished no sample has left one half written.
    worker.held = worker._engine.counts.tokens > before >= HELD_FROM_TOKENS and not finished
    return finished


Worker._step = step_until_held
