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
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from batchgen.engine.request import noise_key
from batchgen.job import claims, folder, journal, manifest, worker
from batchgen.job.status import read_status
from batchgen.job.verify import find_problems
from fake_job import FakeJob

ROWS, N, TOKENS, MODULUS = 36, 2, 12, 97
EVENTS = {"open", "os.link", "os.remove", "os.rename", "os.mkdir", "os.listdir", "sync"}


def checksum(key, tokens):
    return hash((key, *tokens)) % MODULUS


def doomed_worker(job, salt, seed, log):
    rng, events = random.Random(seed), count()
    doom, stall = rng.randrange(rng.choice([25, 100, 300])), rng.randrange(400)
    claims.SURVEY_SECONDS = 0.1
    claims.STALL_SECONDS, worker.SAVE_SECONDS, worker.POLL_SECONDS = 0.2, 0, (0.02, 0.05)

    def trip(event, arguments):
        if event not in EVENTS or str(job.folder.root) not in str(arguments[0]):
            return
        number = next(events)
        if number == stall:
            os.write(log, b"stall\n")
            time.sleep(0.6)
        if number == doom:
            path = arguments[1] if event in ("os.link", "os.rename") else arguments[0]
            target = Path(path.name if event == "sync" else path)
            kind = "journal" if target.suffix[1:].isdigit() else target.suffix or "other"
            os.write(log, f"{event} {kind}\n".encode())
            if event == "sync":
                arguments[0].truncate(rng.randint(arguments[1], arguments[0].tell()))
            os.kill(os.getpid(), signal.SIGKILL)

    def torn_sync(file):
        # The file may keep any part of what was written since the last sync, or lose more.
        file.flush()
        trip("sync", (file, max(file.tell() - 600, 0)))

    folder.sync = journal.sync = manifest.sync = torn_sync
    sys.addaudithook(trip)
    job.work(
        model=lambda key, tokens: salt * MODULUS + checksum(key, tokens),
        drafts=rng.choice([0, 2]),
        lead=rng.randrange(2),
        rank=rng.randrange(4),
        workers=4,
    )


def fork(function, *arguments):
    if pid := os.fork():
        return pid
    try:
        function(*arguments)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def check(job, log):
    assert not list(find_problems(job.folder, job.manifest))
    assert read_status(job.folder).totals.samples_done == ROWS * N
    rows = pq.read_table(job.folder.root).to_pylist()
    places = [(row["row_index"], row["sample_index"], row["prompt"]) for row in rows]
    assert places == [(r, s, f"prompt {r}") for r in range(ROWS) for s in range(N)]
    for row in rows:
        prompt, tokens = list(row["prompt"].encode()), row["completion_token_ids"]
        key = noise_key(0, row["row_index"], row["sample_index"], np.array(prompt))
        assert len(tokens) == TOKENS
        for place, token in enumerate(tokens):
            assert token % MODULUS == checksum(key, prompt + tokens[:place]), "spliced"
        if len({token // MODULUS for token in tokens}) > 1:
            os.write(log, b"sample continued by another worker\n")


def trial(seed, root, log):
    rng, salts = random.Random(seed), count(1)
    job = FakeJob(root, ROWS, rng.choice([2, 5, 12]), N, TOKENS, begin=False)
    width, running = 1 + seed % 16, set()
    while True:
        complete = job.folder.state.exists() and job.manifest.is_complete(job.folder)
        while len(running) < width and not complete:
            running.add(fork(doomed_worker, job, next(salts), rng.random(), log))
        if not running:
            break
        pid, code = os.wait()
        running.remove(pid)
        assert os.waitstatus_to_exitcode(code) in (0, -signal.SIGKILL), f"seed {seed}"
    assert os.waitpid(fork(check, job, log), 0)[1] == 0, f"seed {seed}"


def main(trials):
    with tempfile.TemporaryDirectory() as name:
        log = os.open(f"{name}/log", os.O_CREAT | os.O_WRONLY | os.O_APPEND)
        for seed in range(trials):
            trial(seed, Path(name, str(seed)), log)
        print(json.dumps(Counter(Path(name, "log").read_text().splitlines())))


if __name__ == "__main__":
    main(int(sys.argv[1]))
