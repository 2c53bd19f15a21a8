"""Injects seeded faults into jobs, and checks that no sample is lost, doubled or spliced.

python tests/support/chaos.py FAULTS [FIRST_SEED]

Workers are killed or stalled at points of the write protocol. Under them the input is rewritten,
and the output is deleted, moved or swapped for an older copy. It runs as a program of its own,
because it forks, and that needs a process without threads. Each token holds its worker's salt and a
checksum of all before it. So two attempts always diverge, and a sample spliced from both, or
written by another job, has a wrong checksum.
"""

import gc
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from batchgen.engine.request import noise_key
from batchgen.errors import Failure
from batchgen.inputs import checksums, shards
from batchgen.job import worker
from batchgen.store import claims, folder, journal, rounds
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import read_manifest, require_manifest
from batchgen.store.resume import join_job
from batchgen.store.status import read_status
from batchgen.store.verify import find_problems
from fake_job import FakeJob

ROWS, N, TOKENS, MODULUS = 36, 2, 12, 97
WIDTHS = (1, 2, 16, 3, 8, 12, 4, 6, 5, 10)  # workers at once
EVENTS = {"open", "os.link", "os.remove", "os.rename", "os.mkdir", "os.scandir", "sync"}
UPSETS = (None, "output deleted", "input rewritten", "output moved", "output swapped for a copy")
CONTINUED = "sample continued by another worker"
STOPPED = "stale worker stopped"
TOPPED_UP = "job topped up"


def checksum(key, tokens):
    return hash((key, *tokens)) % MODULUS


def is_first(job, point):
    """The first worker to reach each kind of point dies there, so that none is left to chance."""
    with suppress(FileExistsError):
        os.mkfifo(f"{job.output.root} {point}")
        return True
    return False


def doomed_worker(job, salt, seed, log, limit, upset):
    rng, events = random.Random(seed), count()
    doom, stall = rng.randrange(rng.choice([25, 100, 300])), rng.randrange(400)
    claims.SCAN_SECONDS, claims.STALL_SECONDS, claims.POLL_SECONDS = 0.1, 0.2, (0.02, 0.05)
    claims.LOOKING = claims.MISSING = (500, 20)
    worker.SAVE_SECONDS, worker.IDLE_SECONDS = 0, 0.02

    def trip(event, arguments):
        ours = (str(job.output.root), ".batchgen", "round-", "<_io")
        if event not in EVENTS or not str(arguments[0]).startswith(ours):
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
        with suppress(Failure, *[OSError] * bool(upset)):
            rounds.retry(job.output, False, limit)
    try:
        job.work(
            model=lambda key, tokens: salt * MODULUS + checksum(key, tokens),
            drafts=rng.choice([0, 2]),
            steps_ahead=rng.randrange(2),
            index=rng.randrange(4),
            workers=4,
        )
    except (Failure, OSError) as error:
        # This worker was started before the job grew.
        if not any(grown in str(error) for grown in (f"--max-examples was {ROWS}", "only gain")):
            assert upset, error
            assert upset != "input rewritten" or "input has changed" in str(error), error
            if "no longer holds" in str(error) or "input has changed" in str(error):
                os.write(log, f"{STOPPED}\n".encode())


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
    assert not (problems := list(find_problems(job.folder, require_manifest(job.folder)))), problems
    n = job.manifest.recipe.n
    assert read_status(job.folder).totals.samples_done == job.manifest.rows * n
    rows = pq.read_table(job.folder.root).to_pylist()
    places = [(row["row_index"], row["sample_index"], row["prompt"]) for row in rows]
    assert places == [(r, s, f"prompt {r}") for r in range(job.manifest.rows) for s in range(n)]
    for row in rows:
        prompt, tokens = list(row["prompt"].encode()), row["completion_token_ids"]
        key = noise_key(
            job.manifest.recipe.seed, row["row_index"], row["sample_index"], np.array(prompt)
        )
        assert len(tokens) == limit
        for place, token in enumerate(tokens):
            assert token % MODULUS == checksum(key, prompt + tokens[:place]), "spliced"
        if len({token // MODULUS for token in tokens}) > 1:
            os.write(log, f"{CONTINUED}\n".encode())


def is_done(job, limit):
    stored = read_manifest(job.output)
    if stored is None or stored.samples < job.manifest.samples:
        return False
    return max(stored.recipe.raised_max_tokens, TOKENS) == limit and stored.is_complete(job.folder)


class Trial:
    """Every third job grows, and is then continued to a higher limit, among its old workers.

    Another third is topped up twice, the second time with more rows too.
    """

    def __init__(self, seed, root, log):
        self.seed, self.root, self.log = seed, root, log
        self.rng, self.salts, self.running = random.Random(seed), count(1), set()
        self.job = FakeJob(root, ROWS, self.rng.choice([2, 5, 12]), N, TOKENS, begin=False)
        self.width, self.upset = WIDTHS[seed % len(WIDTHS)], UPSETS[(seed + seed // 10) % 5]
        self.limit = TOKENS

    def run(self):
        phases = [(ROWS, N, TOKENS)]
        if self.seed % 3 == 1:
            phases = [(ROWS - 17, N, TOKENS), *((ROWS, N, TOKENS + more) for more in (0, 3, 6))]
        if self.seed % 3 == 2:
            phases = [(ROWS - 17, 1, TOKENS), (ROWS - 17, N, TOKENS), (ROWS, N + 1, TOKENS)]
            os.write(self.log, f"{TOPPED_UP}\n".encode())
        for phase, (rows, n, self.limit) in enumerate(phases):
            self.change(max_examples=rows, n=n)
            self.job.manifest = replace(
                self.job.manifest, rows_per_part=self.rng.choice([2, 5, 12])
            )
            upsets = 3 if phase == 0 or self.upset in (UPSETS[2], UPSETS[4]) else 0
            while not is_done(self.job, self.limit):
                self.work_until_one_ends()
                begun = self.job.output.state.exists()
                if self.upset and upsets and begun and self.rng.random() < 0.3:
                    self.harm()
                    upsets -= 1
        while self.running:
            self.reap()
        # A worker that was refused or stopped has left the job whole.
        assert is_done(self.job, self.limit), f"seed {self.seed}"
        assert os.waitpid(fork(check, self.job, self.log, self.limit), 0)[1] == 0, self.seed

    def change(self, **settings):
        manifest = self.job.manifest
        self.job.manifest = replace(manifest, recipe=replace(manifest.recipe, **settings))

    def work_until_one_ends(self):
        self.fill()
        self.reap()

    def fill(self):
        while len(self.running) < self.width:
            arguments = (next(self.salts), self.rng.random(), self.log, self.limit, self.upset)
            self.running.add(fork(doomed_worker, self.job, *arguments))

    def reap(self):
        pid, code = os.wait()
        self.running.remove(pid)
        assert os.waitstatus_to_exitcode(code) in (0, -signal.SIGKILL), f"seed {self.seed}"

    def harm(self):
        os.write(self.log, f"{self.upset}\n".encode())
        output, new = self.job.output.root, self.root / "new"
        if self.upset == "input rewritten":
            with self.other_prompts():
                for _ in range(3):
                    self.work_until_one_ends()
            return
        if self.upset == "output swapped for a copy":
            with self.suspended():
                shutil.copytree(output, new)
            for _ in range(2):
                self.work_until_one_ends()
        self.fill()
        time.sleep(self.rng.uniform(0, 0.1))
        if self.upset != "output swapped for a copy":
            self.change(seed=self.job.manifest.recipe.seed + 1)
            join_job(OutputFolder(new), self.job.manifest)
        # A worker that has not joined yet begins its job again if it finds no folder.
        while new.exists():
            with suppress(OSError):
                if self.upset == "output deleted":
                    shutil.rmtree(output, ignore_errors=True)
                else:
                    output.rename(self.root / f"moved-{next(self.salts)}")
            with suppress(OSError):
                new.rename(output)

    @contextmanager
    def other_prompts(self):
        with self.job.paths[0].open("r+b", buffering=0) as file:
            content = file.read()
            os.pwrite(file.fileno(), content.replace(b"prompt ", b"PROMPT "), 0)
            yield
            os.pwrite(file.fileno(), content, 0)

    @contextmanager
    def suspended(self):
        for pid in self.running:
            os.kill(pid, signal.SIGSTOP)
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        yield
        for pid in self.running:
            os.kill(pid, signal.SIGCONT)


def main(faults, first_seed=0):
    # In so small a file, these let an edit slip past the fingerprint, and spread it over blocks.
    shards.BLOCKS, shards.BLOCK_BYTES, checksums.BLOCK_BYTES, shards.NEAR_ROWS = 1, 4, 256, 0
    with tempfile.TemporaryDirectory() as name:
        # What a worker imports on first use is imported once, before any fork.
        FakeJob(Path(name, "warm"), rows=1).work()
        gc.freeze()
        log, seen = os.open(f"{name}/log", os.O_CREAT | os.O_WRONLY | os.O_APPEND), Counter()
        for seed in count(first_seed):
            Trial(seed, Path(name, str(seed)), log).run()
            shutil.rmtree(Path(name, str(seed)))
            seen = Counter(Path(name, "log").read_text().splitlines())
            injected = seen.total() - seen[CONTINUED] - seen[STOPPED] - seen[TOPPED_UP]
            if injected >= faults and seed + 1 - first_seed >= len(UPSETS):
                break
        print(json.dumps({"faults": injected, "jobs": seed + 1 - first_seed, **seen}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
