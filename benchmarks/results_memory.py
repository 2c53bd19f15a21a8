"""Measure the peak memory and time of `report` and `export`, on samples that are all distinct.

python benchmarks/results_memory.py --rows 1000000
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import click
import pyarrow as pa

from batchgen.engine.request import Sample
from batchgen.inputs.shards import Shard
from batchgen.settings import Recipe
from batchgen.store.columns import build_part
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity, choose_rows_per_part
from batchgen.store.parts import write_part
from batchgen.store.resume import join_job


def write_output(folder: OutputFolder, rows: int) -> None:
    recipe = Recipe(prompt_column="prompt", max_tokens=8, max_model_len=64)
    schema, model = pa.schema({"prompt": pa.string()}), ModelIdentity("none", None, "", "")
    shards, size = [Shard("none", 0, rows, "")], choose_rows_per_part(rows, recipe, None, 1)
    manifest = join_job(folder, Manifest(datetime.now(), model, recipe, shards, schema, size))
    for chunk in range(manifest.chunks):
        numbers = manifest.chunk_rows(chunk)
        inputs = pa.table([[f"Question {row}" for row in numbers]], schema)
        samples = [Sample([row], "stop") for row in numbers]
        table = build_part(inputs, numbers, samples, recipe, lambda t, _: f"Answer {t}. " * 12, {})
        with folder.part(chunk).open("wb") as file:
            write_part(file, table, recipe.n, manifest.identity, chunk)


def measure(*arguments: str) -> dict[str, int]:
    started = time.monotonic()
    process = subprocess.Popen([sys.executable, "-m", "batchgen", *arguments], stdout=sys.stderr)
    _, code, usage = os.wait4(process.pid, 0)
    if code:
        raise click.ClickException(f"{arguments[0]} failed.")
    return {
        "peak_mb": usage.ru_maxrss * 1024 // 10**6,
        "seconds": round(time.monotonic() - started),
    }


@click.command(help=__doc__)
@click.option("--rows", default=1_000_000, show_default=True)
def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        write_output(OutputFolder(Path(name, "out")), rows)
        report = measure("report", f"{name}/out", f"--output={name}/report.html")
        export = measure("export", f"{name}/out", f"{name}/dataset")
    click.echo(json.dumps({"rows": rows, "report": report, "export": export}))


if __name__ == "__main__":
    main()
