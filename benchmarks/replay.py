"""Replay a job's output through the real drafter and budget, without a model.

    python benchmarks/replay.py OUT --max-num-seqs 128

OUT must have been run with --token-ids. Speculation never changes the tokens, so the tokens a
step are what a real run would give. The speed is that of a simulated MI300X with Llama 3 8B.
"""

import json
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow.parquet as pq

from batchgen.measure.bench import read_workload
from batchgen.model.checkpoint import Checkpoint
from batchgen.settings import SpeedSettings, TextSettings
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import require_manifest
from simulation import Recording, simulate

SETTINGS: dict[str, dict[str, Any]] = {
    **{f"{drafts} drafts": {"num_speculative_tokens": drafts} for drafts in (0, 2, 4, 8)},
    "4 drafts, lookup alone": {"num_speculative_tokens": 4, "ngram_table_bytes": 0},
    "auto": {},
}


@click.command(help=__doc__)
@click.argument("output", type=click.Path(exists=True, path_type=Path))
@click.option("--max-num-seqs", "batches", type=int, multiple=True, default=[128])
@click.option("--rows", type=int)
def main(output: Path, batches: list[int], rows: int | None) -> None:
    target = Checkpoint(require_manifest(OutputFolder(output)).model.name)
    requests = read_workload((str(output),), TextSettings(max_examples=rows), target).requests
    completions = pq.read_table(output)["completion_token_ids"].to_pylist()
    recordings = [
        Recording(r.prompt, np.array(completions[r.row_index], np.int32)) for r in requests
    ]
    for batch in batches:
        for name, settings in SETTINGS.items():
            speed = SpeedSettings(max_num_seqs=batch, **settings)
            engine, runner = simulate(recordings, speed)
            summary = engine.draft_stats.summary() or {}
            figures = {
                "tokens_per_step": round(summary.get("tokens_per_step", 1), 3),
                "simulated_tokens_per_s": round(engine.counts.tokens / runner.seconds),
            }
            click.echo(json.dumps({"batch": batch, "setting": name} | figures))


if __name__ == "__main__":
    main()
