"""Kills and stalls workers at seeded points of the write protocol, and checks what they leave.

It runs as a program of its own, because it forks, and that needs a process without threads.
Each token holds its worker's salt and a checksum of all before it. So two attempts always
diverge, and a sample spliced from both has a wrong checksum.
"""

import json
import os
import random
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from batchgen.engine.request import noise_key
from batchgen.errors import Failure, Refusal
from batchgen.job import worker
from batchgen.store import claims, folder, journal, rounds
from batchgen.store.manifest import read_manifest, require_manifest
from batchgen.store.status import read_status
from batchgen.store.verify import find_problems
from fake_job import FakeJob

ROWS, N, TOKENS, MODULUS = 36, 2, 12, 97
WIDTHS = (1, 2, 16, 3, 8, 12, 4, 6, 5, 10)  # workers at once
EVENTS = {"open", "os.link", "os.remove", "os.rename", "os.mkdir", "os.listdir", "sync"}


def checksum(key, tokens):
    return hash((key, *tokens)) % MODULUS


def is_first(job, point):
    """The first worker to reach each kind of point dies there, so that none is left to chance."""
    with suppress(FileExistsError):
        os.mkfifo(f"{job.folder.root} {point}")
        return True
    return False


def doomed_worker(job, salt, seed, log, limit):
    rng, events = random.Random(seed), count()
    doom, stall = rng.randrange(rng.choice([25, 100, 300])), rng.randrange(400)
    claims.SCAN_SECONDS = 0.1
    claims.STALL_SECONDS, worker.SAVE_SECONDS, worker.POLL_SECONDS = 0.2, 0, (0.02, 0.05)

    def trip(event, arguments):
        if event not in EVENTS or str(job.folder.root) not in str(arguments[0]):
            return
        number = next(events)
        if number == stall:
            os.write(log, b"stall\n")
            time.sleep(0.6)
        path = arguments[1] if event in ("os.link", "os.rename") else arguments[0]
        target = Path(path.name if event == "sync" else path)
        kind = "journal" if target.suffix[1:].isdigit() else target.suffix or "other"
        if number == doom or is_first(job, f"{event} {kind}"):
            os.write(log, f"{event} {kind}\n".encode())
            if event == "sync":
                arguments[0].truncate(rng.randint(arguments[1], arguments[0].tell()))
            os.kill(os.getpid(), signal.SIGKILL)

    def torn_sync(file):
        # The file may keep any part of what was written since the last sync, or lose more.
        file.flush()
        trip("sync", (file, max(file.tell() - 600, 0)))

    folder.sync = journal.sync = torn_sync
    sys.addaudithook(trip)
    if limit > TOKENS:
        # Every worker tries the retry, so that kills and stalls fall inside it too.
        with suppress(Failure):
            rounds.retry(job.folder, False, limit)
    try:
        job.work(
            model=lambda key, tokens: salt * MODULUS + checksum(key, tokens),
            drafts=rng.choice([0, 2]),
            steps_ahead=rng.randrange(2),
            index=rng.randrange(4),
            workers=4,
        )
    except Refusal as refusal:
        # This worker was started before the job grew.
        assert f"--max-examples was {ROWS}" in str(refusal)


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def check(job, log, limit):
    assert not list(find_problems(job.folder, require_manifest(job.folder)))
    assert read_status(job.folder).totals.samples_done == job.manifest.rows * N
    rows = pq.read_table(job.folder.root).to_pylist()
    places = [(row["row_index"], row["sample_index"], row["prompt"]) for row in rows]
    assert places == [(r, s, f"prompt {r}") for r in range(job.manifest.rows) for s in range(N)]
    for row in rows:
        prompt, tokens = list(row["prompt"].encode()), row["completion_token_ids"]
        key = noise_key(0, row["row_index"], row["sample_index"], np.array(prompt))
        assert len(tokens) == limit
        for place, token in enumerate(tokens):
            assert token % MODULUS == checksum(key, prompt + tokens[:place]), "spliced"
        if len({token // MODULUS for token in tokens}) > 1:
            os.write(log, b"sample continued by another worker\n")


def is_done(job, limit):
    stored = read_manifest(job.folder)
    if stored is None or stored.rows < job.manifest.rows:
        return False
    return max(stored.recipe.raised_max_tokens, TOKENS) == limit and stored.is_complete(job.folder)


def trial(seed, root, log):
    """Every third job then grows, and is continued to a higher limit, among its old workers."""
    rng, salts = random.Random(seed), count(1)
    job = FakeJob(root, ROWS, rng.choice([2, 5, 12]), N, TOKENS, begin=False)
    phases = [(ROWS, TOKENS)]
    if seed % 3 == 1:
        phases = [(ROWS - 7, TOKENS), (ROWS, TOKENS), (ROWS, TOKENS + 3), (ROWS, TOKENS + 6)]
    width, running = WIDTHS[seed % len(WIDTHS)], set()

    def reap():
        pid, code = os.wait()
        running.remove(pid)
        assert os.waitstatus_to_exitcode(code) in (0, -signal.SIGKILL), f"seed {seed}"

    for rows, limit in phases:
        job.manifest = replace(job.manifest, recipe=replace(job.manifest.recipe, max_examples=rows))
        while not is_done(job, limit):
            while len(running) < width:
                running.add(fork(doomed_worker, job, next(salts), rng.random(), log, limit))
            reap()
    while running:
        reap()
    assert os.waitpid(fork(check, job, log, limit), 0)[1] == 0, f"seed {seed}"


def main(trials):
    with tempfile.TemporaryDirectory() as name:
        log = os.open(f"{name}/log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
        for seed in range(trials):
            trial(seed, Path(name, str(seed)), log)
        print(json.dumps(Counter(Path(name, "log").read_text().splitlines())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
