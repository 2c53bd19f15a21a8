"""Compare the speed with a setting that changes the text to the speed without it.

    python benchmarks/text_cost.py chat.parquet --setting top_p=0.9
    python benchmarks/text_cost.py chat.parquet --rows 200 --setting json_schema=schema.json

The sides take turns as in speculation.py. Each sample on the plain side runs to exactly the length
that it has with the setting, so that both do the same work.
"""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import jsonschema

from batchgen.device.backend import choose_backend
from batchgen.inputs.text_files import read_text
from batchgen.measure.bench import read_workload
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import load_models
from batchgen.settings import SpeedSettings, TextSettings
from speculation import Side, race


@click.command(help=__doc__)
@click.argument("workload", type=click.Path(exists=True))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", default=128, show_default=True)
@click.option("--max-tokens", default=128, show_default=True)
@click.option("--temperature", default=1.0, show_default=True)
@click.option("--dtype", default="auto")
@click.option("--setting", required=True, help="A text setting, as key=value.")
def main(
    workload: str,
    model: str,
    rows: int,
    max_tokens: int,
    temperature: float,
    dtype: str,
    setting: str,
) -> None:
    name, value = setting.split("=", 1)
    plain = TextSettings(max_examples=rows, max_tokens=max_tokens, temperature=temperature)
    changes: dict[str, Any] = {name: float(value) if value[0].isdigit() else value}
    text, target = replace(plain, **changes), Checkpoint(model)
    auto = SpeedSettings(dtype=dtype, kv_cache_memory_bytes=2**32)
    off, models = replace(auto, speculate="off"), load_models(target, (), choose_backend(auto))

    changed = read_workload((workload,), text, target)
    free = read_workload((workload,), replace(plain, ignore_eos=True), target)
    race([first := Side(models, off, changed)])
    for request, done in zip(free.requests, first.requests, strict=True):
        request.max_tokens = len(done.sample.tokens)
    sides = [Side(models, speed, work) for speed in (off, auto) for work in (free, changed)]
    race(sides)
    figures = {
        "ratio_without_speculation": round(sides[1].figures(sides[0])["ratio"], 3),
        "ratio_with_speculation": round(sides[3].figures(sides[2])["ratio"], 3),
        "samples_changed_by_speculation": sides[3].figures(sides[1])["different_samples"],
    }
    if text.json_schema:
        validator = jsonschema.Draft202012Validator(json.loads(read_text(Path(text.json_schema))))
        stopped = [r.sample.tokens for r in sides[3].requests if r.sample.finish_reason == "stop"]
        valid = sum(validator.is_valid(json.loads(changed.stops.text(t))) for t in stopped)
        figures |= {"stopped": len(stopped), "valid": valid}
    click.echo(json.dumps(figures))


if __name__ == "__main__":
    main()
