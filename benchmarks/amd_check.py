"""Run `batchgen run` on the kernels' compiled AMD code, and compare its tokens with the reference.

It needs no GPU and no network. The model is tiny, random and in bfloat16, and drafts for itself.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from transformers import PreTrainedModel

from batchgen.engine.request import noise_key
from batchgen_kernels import REFERENCE
from batchgen_kernels.sampling import SamplingTable
from gpu_check import batchgen
from random_models import byte_tokenizer, random_model, save_model

# Prompt, temperature. One is cut across steps, two share pages, and one suits n-gram drafts.
ROWS = (
    ("Name three rivers.", 0.0),
    ("Rewrite this for a child: the tide rises twice a day.", 0.8),
    ("Rewrite this for a child: owls hunt at night.", 0.0),
    ("la la la la la la la la", 0.8),
)
NEW_TOKENS, TOP_K, TOP_P = 12, 20, 0.95
# How far bfloat16 moves a logit of this model, as a share of the logits' spread.
ROUNDING = 0.02


def generate(folder: Path, *flags: str) -> tuple[list[list[int]], dict[str, Any]]:
    """Each sample's tokens, and the job's status."""
    output = tempfile.mkdtemp(dir=folder)
    batchgen(
        *("run", "--input", folder / "prompts.parquet", "--output", output, "--model", folder),
        *("--dtype=bfloat16", "--device=cpu", "--no-chat-template", "--token-ids", "--ignore-eos"),
        *("--max-tokens", NEW_TOKENS, "--top-k", TOP_K, "--top-p", TOP_P),
        *("--temperature-column=temperature", *flags),
    )
    status = json.loads(batchgen("status", output, "--json"))
    return pq.read_table(output)["completion_token_ids"].to_pylist(), status


@torch.no_grad()
def unexplained(model: PreTrainedModel, row: int, tokens: list[int], tries: int = 200) -> list[int]:
    """The places of the tokens that no rounding of transformers' logits would have drawn."""
    text, temperature = ROWS[row]
    prompt = byte_tokenizer().encode(text)
    logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
    key = noise_key(0, row, 0, np.array(prompt, np.int32))
    table = SamplingTable(*(torch.tensor([v]) for v in (key, temperature, TOP_K, TOP_P, 0.0)))
    slots, generator = torch.zeros(tries, dtype=torch.int64), torch.Generator().manual_seed(0)
    places = []
    for place, (exact, token) in enumerate(zip(logits, tokens, strict=True)):
        noise = ROUNDING * exact.std() * torch.randn((tries, len(exact)), generator=generator)
        if token not in REFERENCE.sample(exact + noise, slots, slots + place, table):
            places.append(place)
    return places


@click.command(help=__doc__)
@click.option("--target", default="gfx942", type=click.Choice(["gfx90a", "gfx942", "gfx950"]))
def main(target: str) -> None:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), random_model().bfloat16()
        save_model(folder, model)
        prompts, temperatures = zip(*ROWS, strict=True)
        rows = pa.table({"prompt": prompts, "temperature": temperatures})
        pq.write_table(rows, folder / "prompts.parquet")
        expected, _ = generate(folder, "--kernels=torch", "--speculate=off")
        found, status = generate(
            *(folder, f"--kernels={target}", f"--draft-model={folder}"),
            *("--num-speculative-tokens=3", "--max-num-seqs=3", "--max-num-batched-tokens=48"),
        )

    failures, model = [], model.float()
    for row, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if ours == theirs:
            click.echo(f"row {row}: the same {len(ours)} tokens as the references")
        else:
            click.echo(f"row {row}: {ours}, where the references give {theirs}")
        # Past a near-tie the references are no guide, so every token is judged by its own history.
        if places := unexplained(model, row, ours):
            failures.append(f"No near-tie explains tokens {places} of row {row}.")
    if 2 * sum(ours == theirs for ours, theirs in zip(found, expected, strict=True)) < len(ROWS):
        failures.append("Most rows differ, which is too many for near-ties.")
    click.echo(f"{status['accepted_tokens']} of {status['draft_tokens']} drafts were accepted")
    if status["accepted_tokens"] < len(ROWS) * NEW_TOKENS / 3:
        failures.append("Too few drafts were accepted.")
    if failures:
        raise click.ClickException(" ".join(failures))
    click.echo(f"The {target} code passed, in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()
