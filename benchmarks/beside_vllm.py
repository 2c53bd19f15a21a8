"""Run batchgen and vLLM in turn on the same rows, and print the ratio of their speeds.

    python benchmarks/beside_vllm.py rows.parquet --model NAME --vllm-python ENV/bin/python

Both get the same prompt tokens and sampling settings. The time covers prefill and decoding, after
loading and warm-up. Each run is a new process, so no cache or drafter is warm.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import click

from batchgen.measure.bench import read_workload
from batchgen.model.checkpoint import Checkpoint
from batchgen.settings import TextSettings


def figures_from(command: list[str]) -> dict[str, Any]:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{shlex.join(command)} failed:\n{done.stderr[-4000:]}")
    return json.loads([line for line in done.stdout.splitlines() if line.startswith("{")][-1])


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--model", required=True)
@click.option("--rows", default=128, show_default=True)
@click.option("--max-tokens", default=128, show_default=True)
@click.option("--n", default=1, help="Samples of each row. vLLM gets each row that many times.")
@click.option("--temperature", "temperatures", multiple=True, default=[0.0], show_default=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--batchgen-flags", default="", help="More flags for `batchgen bench`.")
@click.option("--vllm-python", default=sys.executable, help="The command for vLLM's Python.")
@click.option(
    "--vllm-setting",
    "settings",
    multiple=True,
    default=["{}"],
    help="Arguments of vllm.LLM as JSON. Of several, the fastest counts.",
)
def main(
    workloads: list[str],
    model: str,
    rows: int,
    max_tokens: int,
    n: int,
    temperatures: list[float],
    rounds: int,
    batchgen_flags: str,
    vllm_python: str,
    settings: list[str],
) -> None:
    ratios = []
    for path, temperature in ((path, t) for t in temperatures for path in workloads):
        text = TextSettings(max_examples=rows, max_tokens=max_tokens, temperature=temperature, n=n)
        workload = read_workload((path,), text, Checkpoint(model))
        task = {
            "model": model,
            "prompts": [request.prompt.tolist() for request in workload.requests],
            "sampling": vars(workload.requests[0].sampling) | {"max_tokens": max_tokens},
        }
        bench = [sys.executable, "-m", "batchgen", "bench", "--json", f"--input={path}"]
        bench += [f"--model={model}", f"--max-examples={rows}", f"--max-tokens={max_tokens}"]
        bench += [f"--temperature={temperature}", f"--n={n}", *shlex.split(batchgen_flags)]
        with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
            json.dump(task, file)
            file.flush()
            peer = [*shlex.split(vllm_python), str(Path(__file__).with_name("vllm_side.py"))]
            commands = [bench, *([*peer, file.name, setting] for setting in settings)]
            runs = [[figures_from(command) for command in commands] for _ in range(rounds)]
        ours, *theirs = (
            median(run["output_tokens_per_s"] for run in side) for side in zip(*runs, strict=True)
        )
        ratios.append(ours / max(theirs))
        figures = {
            "batchgen": round(ours),
            "vllm": [round(speed) for speed in theirs],
            "ratio": round(ratios[-1], 2),
            "share_of_limit": round(median(run[0]["share_of_limit"] for run in runs), 2),
            "output_tokens": [run["output_tokens"] for run in runs[0]],
            "start_up_seconds": [round(run["start_up_seconds"]) for run in runs[0]],
        }
        click.echo(json.dumps({"workload": path, "temperature": temperature} | figures))
    click.echo(json.dumps({"geometric_mean": round(geometric_mean(ratios), 2)}))


if __name__ == "__main__":
    main()
