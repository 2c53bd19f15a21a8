"""Compare -tp N with -tp 1 on a CPU in float32: the tokens, and each rank's peak memory.

Any other arguments go to `batchgen run`.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import psutil
import pyarrow.parquet as pq
import torch

from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.skeleton import build_skeleton


def run(*flags: str) -> tuple[list[list[int]], list[list[int]], int]:
    """The tokens, each rank's peak resident bytes once loaded and in all, and accepted drafts."""
    peaks: dict[int, list[int]] = {}
    with tempfile.TemporaryDirectory() as output:
        fixed = (f"--output={output}", "--device=cpu", "--dtype=float32", "--token-ids")
        process = psutil.Popen(
            [sys.executable, "-m", "batchgen", "run", *flags, *fixed], stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            # The job's folder appears once the model is loaded and warmed up.
            begun = Path(output, ".batchgen").exists()
            with suppress(psutil.Error, OSError):
                for child in process.children(recursive=True):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    if "python" in child.name() and (peak := re.search(r"VmHWM:\s*(\d+)", status)):
                        size, own = 1024 * int(peak[1]), peaks.setdefault(child.pid, [0, 0])
                        own[:] = own[0] if begun else size, size
            time.sleep(0.2)
        if process.returncode:
            raise click.ClickException(f"batchgen exited with {process.returncode}")
        table = pq.read_table(output)
    accepted = sum(table["accepted_tokens"].to_pylist())
    return table["completion_token_ids"].to_pylist(), list(peaks.values()), accepted


@click.command(help=__doc__, context_settings={"ignore_unknown_options": True})
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--ranks", default=2, show_default=True)
@click.argument("flags", nargs=-1)
def main(model: str, draft_model: str, ranks: int, flags: tuple[str, ...]) -> None:
    weights = 4 * build_skeleton(Checkpoint(model).config, torch.float32).num_parameters()
    drafting = (f"--draft-model={draft_model}", "--num-speculative-tokens=3")
    expected = None
    for size, speculation in (
        (1, ("--speculate=off",)),
        (ranks, ("--speculate=off",)),
        (ranks, drafting),
    ):
        tokens, peaks, accepted = run(
            *flags, *speculation, f"--model={model}", f"--tensor-parallel-size={size}"
        )
        expected = expected or tokens
        result = {
            "ranks": size,
            "accepted_drafts": accepted,
            "samples": len(tokens),
            "tokens": sum(map(len, tokens)),
            "same_samples": sum(a == b for a, b in zip(tokens, expected, strict=True)),
            "peak_while_loading": [round(loading / weights, 3) for loading, _ in peaks[:size]],
            "peak_in_all": [round(overall / weights, 3) for _, overall in peaks[:size]],
        }
        click.echo(json.dumps(result))


if __name__ == "__main__":
    main()
