"""Compare `batchgen run` with transformers' `generate`, greedy and in float32.

    python benchmarks/agreement.py chat.parquet --setting "--speculate ngram"

Each workload is a Parquet file with a `messages` column. The exit code is 1 if any sample differs
at a token where the reference's top two logits are not a near-tie.
"""

import json
import shlex
import subprocess
import sys
import tempfile
from typing import Any, NamedTuple

import click
import pyarrow.parquet as pq
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

NEAR_TIE = 1e-4


class Reference(NamedTuple):
    tokens: list[int]
    gaps: list[float]  # between the top two logits, at each token


def generate(name: str, chats: list[Any], max_tokens: int) -> list[Reference]:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    references = []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=max_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        top = torch.cat(output.logits).topk(2).values
        tokens = output.sequences[0, inputs["input_ids"].shape[1] :]
        references.append(Reference(tokens.tolist(), (top[:, 0] - top[:, 1]).tolist()))
    return references


def batchgen(*arguments: str) -> str:
    command = [sys.executable, "-m", "batchgen", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def verdict(tokens: list[int], reference: Reference) -> str:
    for ours, theirs, gap in zip(tokens, *reference, strict=False):
        if ours != theirs:
            return "near-tie" if gap < NEAR_TIE else "different"
    return "same" if len(tokens) == len(reference.tokens) else "different"


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", default=24, show_default=True)
@click.option("--max-tokens", default=48, show_default=True)
@click.option("--setting", "settings", multiple=True, default=[""], help="More flags for a run.")
def main(workloads: list[str], model: str, rows: int, max_tokens: int, settings: list[str]) -> None:
    different = 0
    for workload in workloads:
        chats = pq.read_table(workload)["messages"][:rows].to_pylist()
        references = generate(model, chats, max_tokens)
        for setting in settings:
            with tempfile.TemporaryDirectory() as output:
                batchgen(
                    *("run", "--input", workload, "--output", output, "--model", model),
                    *("--max-examples", str(rows), "--max-tokens", str(max_tokens)),
                    *("--dtype", "float32", "--temperature", "0", "--token-ids"),
                    *shlex.split(setting),
                )
                status = json.loads(batchgen("status", output, "--json"))
                samples = pq.read_table(output)["completion_token_ids"].to_pylist()
            verdicts = [verdict(*pair) for pair in zip(samples, references, strict=True)]
            different += verdicts.count("different")
            figures = {name: verdicts.count(name) for name in ("same", "near-tie", "different")}
            figures |= {k: status[k] for k in ("draft_tokens", "accepted_tokens", "preemptions")}
            click.echo(json.dumps({"workload": workload, "setting": setting} | figures))
    sys.exit(1 if different else 0)


if __name__ == "__main__":
    main()
