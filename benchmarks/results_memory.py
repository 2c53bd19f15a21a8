"""Measure the peak memory and time of `report` and `export`, on samples that are all distinct.

python benchmarks/results_memory.py --rows 1000000
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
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

SAMPLES_A_ROW = 4
# Each command's name, and its flags.
COMMANDS = {
    "report": [],
    # This one keeps no hashes.
    "filtered": [
        "--where=hash(completion) % 10 > 0",
        "--best-by=hash(row_index, sample_index)",
        "--keep-duplicates",
    ],
    "export": [],
    "near-duplicates": ["--near-duplicates=0.8", "--form=text"],
}


def write_output(folder: OutputFolder, rows: int) -> None:
    recipe = Recipe(prompt_column="prompt", max_tokens=8, max_model_len=64, n=SAMPLES_A_ROW)
    schema, model = pa.schema({"prompt": pa.string()}), ModelIdentity("none", None, "", "")
    shards, size = [Shard("none", 0, rows, "")], choose_rows_per_part(rows, recipe, None, 1)
    manifest = join_job(folder, Manifest(datetime.now(), model, recipe, shards, schema, size))
    for chunk in range(manifest.chunks):
        numbers = manifest.chunk_rows(chunk)
        inputs = pa.table([[f"Question {row}" for row in numbers]], schema)
        samples = [Sample([row, index], "stop") for row in numbers for index in range(recipe.n)]
        table = build_part(inputs, numbers, samples, recipe, _text, {})
        with folder.part(chunk).open("wb") as file:
            write_part(file, table, recipe.n, manifest.identity, chunk)


def _text(tokens: list[int], thinking: bool) -> str:
    return " ".join(f"answer{tokens[0]}_{tokens[1]}_{word}" for word in range(10))


def measure(*arguments: str) -> dict[str, int]:
    process = subprocess.Popen([sys.executable, "-m", "batchgen", *arguments], stdout=sys.stderr)
    _, code, usage = os.wait4(process.pid, 0)
    if code:
        raise click.ClickException(f"{arguments[0]} failed.")
    return {
        "peak_mb": usage.ru_maxrss * 1024 // 10**6,
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime),
    }


@click.command(help=__doc__)
@click.option("--rows", default=1_000_000, show_default=True, help="Rows of the output.")
@click.option("--only", type=click.Choice(list(COMMANDS)), multiple=True, help="May be repeated.")
def main(rows: int, only: tuple[str, ...]) -> None:
    with tempfile.TemporaryDirectory() as name:
        # A child's peak starts from its parent's, so this process must stay small.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_output, (OutputFolder(Path(name, "out")), rows // SAMPLES_A_ROW))
        for command in only or COMMANDS:
            arguments = ["export", f"{name}/out", f"{name}/{command}", *COMMANDS[command]]
            if command == "report":
                arguments = ["report", f"{name}/out", f"--output={name}/report.html"]
            click.echo(json.dumps({"command": command, "rows": rows, **measure(*arguments)}))


if __name__ == "__main__":
    main()
