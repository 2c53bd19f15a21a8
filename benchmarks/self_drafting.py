"""Measure how often a model's drafts from sparse KV are right, and simulate what that gives a GPU.

python benchmarks/self_drafting.py measure long.parquet > acceptance.json
python benchmarks/self_drafting.py predict acceptance.json
"""

import gc
import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TextIO

import click
import numpy as np

from batchgen.device.backend import choose_backend
from batchgen.device.memory import GPU_BATCH
from batchgen.engine.plan import Plan
from batchgen.engine.speculation.sparsity import DEPTHS, NO_PASSES, PERCENTS
from batchgen.measure.bench import read_workload
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import load_models
from batchgen.settings import SpeedSettings, TextSettings
from simulation import KV_BYTES, Chances, Recording, simulate
from speculation import Side, prefill, race

# 90% of an MI300X's memory, less the weights and the working memory.
POOL_TOKENS = int((0.9 * 192 - 15 - 4) * 2**30 / KV_BYTES)


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.argument("workload", type=click.Path(exists=True))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", default=16, show_default=True)
@click.option("--max-tokens", default=256, show_default=True)
@click.option("--temperature", default=0.8, show_default=True)
def measure(workload: str, model: str, rows: int, max_tokens: int, temperature: float) -> None:
    """At each percent of the KV and each depth, how often a draft is right after right ones."""
    speed = SpeedSettings(dtype="float32", speculate="self", num_speculative_tokens=max(DEPTHS))
    text = TextSettings(max_examples=rows, max_tokens=max_tokens, temperature=temperature)
    target = Checkpoint(model)
    models = load_models(target, (), choose_backend(speed))
    requests = read_workload((workload,), replace(text, ignore_eos=True), target)
    reader, chances = Side(models, replace(speed, speculate="off"), requests), {}
    for percent in PERCENTS:
        gc.collect()  # The last side's KV pool.
        side = Side(models, speed, requests)
        runner = side.engine.runner
        runner.launch = partial(launch_at, percent, runner.launch)  # type: ignore[method-assign]
        prefill(reader, side)
        race([side])
        positions = (side.engine.draft_stats.summary() or {})["by_position"]
        verified, accepted = np.array([list(counts.values()) for counts in positions]).T
        # A few drafts go unverified at a sample's end, so each depth is divided by its own count.
        right = np.r_[1, accepted / verified]
        chances[percent] = (right[1:] / right[:-1]).clip(max=1).round(3).tolist()
    click.echo(json.dumps(chances).replace("], ", "],\n "))


def launch_at(percent: int, launch: Callable[[Plan], None], plan: Plan) -> None:
    passes = {index: each._replace(kv_percent=percent) for index, each in plan.passes.items()}
    launch(replace(plan, passes=passes))


@main.command()
@click.argument("acceptance", type=click.File())
@click.option("--context", "contexts", multiple=True, default=[8000, 16000], show_default=True)
@click.option("--max-tokens", default=2000, show_default=True)
def predict(acceptance: TextIO, contexts: list[int], max_tokens: int) -> None:
    """Decoding with `self` over that with `off`, for as many requests as an MI300X holds."""
    chances = read_chances(acceptance)
    for context in contexts:
        click.echo(json.dumps({"context": context} | simulated_gain(chances, context, max_tokens)))


def read_chances(file: TextIO) -> Chances:
    return {int(percent): each for percent, each in json.load(file).items()}


def simulated_gain(chances: Chances, context: int, max_tokens: int) -> dict[str, float]:
    """`context` is the mean over a completion. The text is random, and so has no n-grams."""
    rows, random = POOL_TOKENS // (context + max_tokens // 2), np.random.default_rng(0)
    texts = random.integers(0, 30000, (rows, context + max_tokens // 2), np.int32)
    recordings = [Recording(text[:-max_tokens], text[-max_tokens:]) for text in texts]
    speed = SpeedSettings(max_num_seqs=GPU_BATCH[0], speculate="off")
    _, plain = simulate(recordings, speed)
    engine, fast = simulate(recordings, replace(speed, speculate="self"), sparse=chances)
    depth, *_, percent = np.median(
        [plan.passes.get(0, NO_PASSES) for plan in fast.plans], 0
    ).tolist()
    return {
        "requests": rows,
        "decoding_ratio": round(fast.decoding_speed / plain.decoding_speed, 3),
        "tokens_per_step": round((engine.draft_stats.summary() or {})["tokens_per_step"], 2),
        "median_depth": depth,
        "median_percent": percent,
    }


if __name__ == "__main__":
    main()
