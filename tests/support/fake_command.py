"""The real command, with the fake runner in place of a model, for a job that has begun.

A prompt says how the engine treats it. The environment can give FAKE_GPUS, a FAKE_DELAY in seconds
for each token, which lasts while the file FAKE_GATE is missing, and FAKE_BROKEN.
"""

import os
import signal
import time
from pathlib import Path

from fake_runner import fake_engine, next_token


def model(key, tokens):
    if tokens[:5] == list(b"fault") or os.environ.get("FAKE_BROKEN") == "always":
        os.kill(os.getpid(), signal.SIGBUS)
    if tokens[:5] == list(b"raise") and len(tokens) > 7:
        raise RuntimeError("HIP error: an illegal memory access was encountered")
    if os.environ.get("FAKE_BROKEN") == "when long" and len(tokens) > 30:
        os.kill(os.getpid(), signal.SIGBUS)
    if tokens[:4] == list(b"hang"):
        time.sleep(1000)
    if not Path(os.environ.get("FAKE_GATE", "/nonexistent")).exists():
        time.sleep(float(os.environ.get("FAKE_DELAY", 0)))
    return next_token(key, tokens) or 1


def run_job(assignment, link):
    from batchgen.store.folder import OutputFolder
    from batchgen.store.manifest import read_manifest
    from fake_job import work

    job, worker = (
        assignment.job,
        link.worker_context(assignment, int(os.environ.get("FAKE_GPUS", 0))),
    )
    if os.environ.get("FAKE_BROKEN") == "loading":
        raise MemoryError("no room for the weights")
    if os.environ.get("FAKE_BROKEN") == "stuck":
        time.sleep(1000)
    folder, (engine, _) = (
        OutputFolder(job.output),
        fake_engine(slots=8, step_tokens=128, model=model),
    )
    link.stop.defer()
    work(folder, read_manifest(folder), [Path(job.inputs[0])], engine, worker, job.safeguards)


if __name__ == "__main__":
    from batchgen.cli import main
    from batchgen.process import supervisor
    from batchgen.runtime import run

    supervisor.GRACE_SECONDS = 0.2
    supervisor.FIRST_POLL_SECONDS, supervisor.POLL_SECONDS = 0, 1
    run.ENTRY = "fake_command:run_job"
    main()
