"""A model's perplexity on some text, through the paged engine, with and without FP8.

The last setting is what chips with FP8 compute: the inputs of each matmul are quantised too.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import click
import pyarrow.parquet as pq
import torch
from torch import Tensor

from batchgen.device.backend import Backend, choose_backend
from batchgen.model.attention import Batch
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.paged import PagedModel
from batchgen.runtime.builder import load_models
from batchgen.settings import Precision, SpeedSettings
from batchgen_kernels.attention import PAGE_SIZE


def settings(backend: Backend) -> Iterator[tuple[str, Backend, Precision]]:
    both = Precision(quantization="fp8", kv_cache_dtype="fp8")
    yield "plain", backend, Precision()
    yield "FP8 weights and KV", backend, both
    if backend.is_cpu:
        kernels = replace(backend.kernels, fp8_dtype=lambda device: torch.float8_e4m3fnuz)
        yield "FP8 weights, KV and inputs", replace(backend, kernels=kernels), both


@torch.inference_mode()
def loss(model: PagedModel, tokens: Tensor) -> float:
    """The mean over one sequence. Attention reads every key and value back from the cache."""
    positions = torch.arange(len(tokens) - 1, device=tokens.device)
    table, ends = positions[None, ::PAGE_SIZE] // PAGE_SIZE, tokens.new_tensor([0, len(positions)])
    model.cache.allocate(table.shape[1], slots=1)
    batch = Batch(tokens[:-1], positions, [positions], [table.int()], ends, ends[1:])
    logits = model.head(model.body(batch)[0]).float()
    return float(torch.nn.functional.cross_entropy(logits, tokens[1:].long()))


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--column", default="text", show_default=True)
@click.option("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", show_default=True)
@click.option("--dtype", default="bfloat16", show_default=True)
@click.option("--sequences", default=16, show_default=True)
@click.option("--length", default=512, show_default=True)
def main(source: Path, column: str, model: str, dtype: str, sequences: int, length: int) -> None:
    backend, target = choose_backend(SpeedSettings(dtype=dtype)), Checkpoint(model)
    text = "\n\n".join(pq.read_table(source)[column].to_pylist())
    tokens = torch.tensor(target.tokenizer.encode(text), dtype=torch.int32, device=backend.device)
    rows = [part[:length] for part in tokens.tensor_split(sequences)]
    plain = None
    for name, on, precision in settings(backend):
        paged = load_models(target, (), on, precision).target
        losses = torch.tensor([loss(paged, row) for row in rows])
        plain = losses if plain is None else plain
        figures = {
            "perplexity": losses.mean().exp(),
            "change": (losses - plain).mean().expm1(),
            "standard_error": (losses - plain).std() / sequences**0.5,
        }
        click.echo(
            json.dumps({"setting": name} | {k: round(float(v), 4) for k, v in figures.items()})
        )


if __name__ == "__main__":
    main()
