"""Measure all that a worker does around the model, with a device that answers at once.

python benchmarks/job_overhead.py speed chat.parquet
python benchmarks/job_overhead.py scale --rows 10000000
"""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from batchgen.engine.capacity import Capacity
from batchgen.engine.engine import Engine
from batchgen.engine.stops import StopRules
from batchgen.job.worker import Worker, WorkerContext
from batchgen.prompts.requests import RequestBuilder
from batchgen.settings import Job, TextSettings
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from batchgen.store.resume import join_job
from instant_runner import VOCAB, InstantRunner

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPACITY = Capacity(slots=1024, step_tokens=8192, pages=2**16, page_size=16, context=8192, drafts=0)
# With 110 bytes of other data a row, such a row group takes about 128 MB.
GROUP_ROWS = 1_000_000


class BareTokenizer:
    """The same tokenizer without transformers, whose memory would hide the worker's own."""

    def __init__(self, folder: Path) -> None:
        self.backend = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def encode(self, text: str, **options: Any) -> list[int]:
        return self.backend.encode(text).ids

    def decode(self, tokens: list[int], **options: Any) -> str:
        return self.backend.decode(tokens)

    def apply_chat_template(self, conversation: Any, **options: Any) -> str:
        raise TypeError("this job has no chat template")


def work(job: Job, tokenizer: Any, decode: Callable[[list[int]], str]) -> InstantRunner:
    folder, runner = OutputFolder(job.output), InstantRunner(CAPACITY, steps_ahead=0)
    manifest = require_manifest(folder)
    request_builder = RequestBuilder(tokenizer, manifest.recipe, manifest.created, VOCAB)
    engine = Engine(runner, CAPACITY, StopRules((), (), decode))
    Worker(
        folder,
        manifest,
        [Path(job.inputs[0])],
        request_builder,
        engine,
        job.safeguards,
        WorkerContext(),
    ).run()
    return runner


def peak_megabytes(job: Job, model: Path) -> float:
    tokenizer = BareTokenizer(model)
    work(job, tokenizer, tokenizer.backend.decode)
    # ru_maxrss would include the parent's memory from before the exec.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6


def begin(job: Job) -> Any:
    """Do what `run` does before it loads weights, and return the checkpoint."""
    from batchgen.runtime.prepare import prepare

    prepared = prepare(job, workers=1)
    join_job(prepared.folder, prepared.manifest)
    return prepared.target


def timed_command(*arguments: object) -> float:
    started = time.monotonic()
    command = [sys.executable, "-m", "batchgen", *map(str, arguments)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("workload", type=click.Path(exists=True))
@click.option("--rows", default=20_000, show_default=True)
@click.option("--max-tokens", default=256, show_default=True)
def speed(workload: str, rows: int, max_tokens: int) -> None:
    """Output tokens a second, over a workload's rows repeated."""
    from batchgen.runtime.recipe import stop_rules

    with tempfile.TemporaryDirectory() as name:
        table = pq.read_table(workload)
        pq.write_table(table.take(np.arange(rows) % len(table)), f"{name}/in.parquet")
        text = TextSettings(model=MODEL, max_tokens=max_tokens)
        job = Job(inputs=(f"{name}/in.parquet",), output=Path(name, "out"), text=text)
        checkpoint = begin(job)
        decode = stop_rules(require_manifest(OutputFolder(job.output)).recipe, checkpoint).decode
        started = time.monotonic()
        work(job, checkpoint.tokenizer, decode)
        seconds = time.monotonic() - started
        tokens = pq.read_table(job.output)["completion_tokens"].to_numpy().sum()
    click.echo(json.dumps({"output_tokens_per_s": round(tokens / seconds)}))


@main.command()
@click.option("--rows", default=1_000_000, show_default=True)
def scale(rows: int) -> None:
    """Peak memory over a whole job, then the delays in a job that is 99% done."""
    with tempfile.TemporaryDirectory() as name:
        random, source = np.random.default_rng(0), f"{name}/in.parquet"
        schema = pa.schema({"prompt": pa.string(), "data": pa.binary(110)})
        with pq.ParquetWriter(source, schema) as writer:
            for first in range(0, rows, GROUP_ROWS):
                count = min(GROUP_ROWS, rows - first)
                prompts = pa.array([f"Question {row}" for row in range(first, first + count)])
                data = random.integers(0, 256, (count, 110), np.uint8)
                column = pa.Array.from_buffers(pa.binary(110), count, [None, pa.py_buffer(data)])
                writer.write_table(pa.table([prompts, column], schema), count)
        text = TextSettings(model=MODEL, max_tokens=2, no_chat_template=True)
        job = Job(inputs=(source,), output=Path(name, "out"), text=text)
        model = begin(job).folder
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = {"peak_mb": pool.submit(peak_megabytes, job, model).result()}

        # The last rows of a row group take the longest to reach.
        folder = OutputFolder(job.output)
        for chunk in sorted(folder.parts())[-len(folder.parts()) // 100 :]:
            folder.part(chunk).unlink()
        figures["status_s"] = timed_command("status", job.output)
        started, tokenizer = time.monotonic(), begin(job).tokenizer
        figures["first_request_s"] = (work(job, tokenizer, str).first_launch or 0) - started
        figures["verify_s"] = timed_command("verify", job.output)
    click.echo(
        json.dumps({"rows": rows} | {key: round(value, 2) for key, value in figures.items()})
    )


if __name__ == "__main__":
    main()
