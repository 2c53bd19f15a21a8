"""What a job would cost in GPU hours: a range from data sheets, or a figure from a benchmark."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from tqdm import tqdm

from batchgen.cluster.gpus import GPUS, Gpu
from batchgen.cluster.sites import Site
from batchgen.engine.speculation.cost_model import Floats
from batchgen.errors import Refusal
from batchgen.inputs.text_files import read_text
from batchgen.measure.limit import count_pairs
from batchgen.measure.survey import Survey
from batchgen.model.cache import caches_by_config
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.fit import BANDWIDTH_SHARE, FLOPS_SHARE, Planner, Samples
from batchgen.settings import Job, Recipe
from batchgen_kernels import REFERENCE

DEFAULT_GPU = "mi300x"
# The low end's completions use this share of their limit, and the high end runs at half speed.
SHORT_SHARE, SLOWDOWN = 0.25, 2
FEW_HOURS = 0.01  # Starting the job takes longer.
# In a part, after compression.
TEXT_BYTES, ID_BYTES, LOGPROB_BYTES, STATISTICS_BYTES = 1.5, 1.5, 4.5, 25


class Hardware(NamedTuple):
    """What the flags say of where the job will run."""

    gpu: Gpu | None
    site: Site
    gpus_per_node: int | None

    @property
    def priced(self) -> Gpu:
        return self.gpu or GPUS[DEFAULT_GPU]


class Scenario(NamedTuple):
    """A job's work at one end of the range."""

    samples: float
    prompts: Floats  # the lengths of some of them
    fresh_share: float  # of a prompt, which the prefix cache does not give
    completion: float  # the mean length

    @classmethod
    def of(cls, survey: Survey, target: Checkpoint, recipe: Recipe, rows: int, low: bool) -> Self:
        lengths = np.array(survey.limits, float)
        if recipe.choice and not recipe.reasoning_tags:
            labels = target.tokenizer(list(recipe.choice), add_special_tokens=False)["input_ids"]
            lengths = np.minimum(lengths, max(map(len, labels)) + 1)
        elif low and not recipe.ignore_eos:
            lengths = np.minimum(np.maximum(SHORT_SHARE * lengths, recipe.min_tokens), lengths)
        samples, prompts = survey.valid_samples(rows, recipe), np.array(survey.lengths, float)
        return cls(samples, prompts, survey.fresh_share(recipe), max(lengths.mean(), 1))


def estimate_hours(
    job: Job, target: Checkpoint, recipe: Recipe, survey: Survey, ends: list[Scenario], gpu: Gpu
) -> tuple[Floats | None, list[str]]:
    """The range of GPU hours, and the lines that describe it. None if no -tp fits the GPU."""
    planner = Planner(target, job.speed, recipe, gpu, survey.sizes(recipe))
    asked = job.speed.tensor_parallel_size
    fitting = [asked] if planner.fit(asked).requests else [fit.ranks for fit in planner.options]
    if not fitting:
        return None, [f"GPU hours can't be estimated: no -tp lets the model fit {gpu.name}."]
    config, meta = target.config.get_text_config(), torch.device("meta")
    caches = caches_by_config(config, 1, REFERENCE, torch.bfloat16, meta)
    shapes = [cache.shape for cache in caches if cache.spec.token_bytes]
    shares = all(cache.spec.prefix_caching for cache in caches)
    hours, lines = [], []
    for name, (samples, prompts, fresh, completion), slowdown in zip(
        ("Low", "High"), ends, (1, SLOWDOWN), strict=True
    ):
        prompt, fresh = prompts.mean(), fresh if shares else 1
        sizes = Samples(prompt, completion, 1, recipe.max_model_len, cached=prompt * (1 - fresh))
        seconds = completion / planner.fit(fitting[0], sizes).tokens_per_second
        # The planner leaves out the attention within a prompt, which grows with its square.
        flops = sum(4 * s.heads * s.head_dim * count_pairs(prompts, s.window) for s in shapes)
        seconds = slowdown * (seconds + fresh * flops / len(prompts) / (gpu.flops * FLOPS_SHARE))
        hours.append(samples * seconds / 3600)
        lines.append(
            f"  {name} end: {samples:,.0f} samples of {prompt:,.0f} tokens in and "
            f"{completion:,.0f} out, at {completion / seconds:,.0f} output tokens/s a GPU"
        )
    if fitting[0] != asked:
        lines.append(f"  This is with -tp {fitting[0]}, the least that fits.")
    return np.array(hours), [f"GPU hours: {describe_range(np.array(hours), gpu)}", *lines]


def describe_range(hours: Floats, gpu: Gpu) -> str:
    span = f"under {FEW_HOURS}" if hours.max() < FEW_HOURS else f"roughly {_span(hours)}"
    return f"{span} on {gpu.name} (an estimate, not a measurement)"


def describe_assumptions(hardware: Hardware) -> Iterator[str]:
    yield (
        f"The low end assumes {BANDWIDTH_SHARE:.0%} of the GPU's published bandwidth and "
        f"{FLOPS_SHARE:.0%} of its matrix rate, and completions that end early if they can. The "
        f"high end assumes half of those rates, and every completion at its limit. Both "
        "count the prompts, but not speculation, start-up or idle GPUs."
    )
    if hardware.gpu is None:
        yield f"{hardware.priced.name} is only a default. Name your own with --gpu or --site."


def describe_bill(hours: Floats, hardware: Hardware) -> Iterator[str]:
    """GPU hours in the units that an allocation is granted in."""
    gpu, site, gpus_per_node = hardware
    if hours.max() < FEW_HOURS:
        return
    if gpus_per_node:
        nodes = hours / gpus_per_node
        line = f"Node hours: {_span(nodes)}, with {gpus_per_node} GPUs a node"
        if site.node_hour_cost and gpu == GPUS.get(site.gpu, gpu):
            rate, unit = site.node_hour_cost
            line += f". The site bills that as {_span(nodes * rate)} {unit}"
        yield line
    if gpu == GPUS["mi250x"]:
        yield "A GPU here is one die (GCD), of which an MI250X module has two."


def describe_bench(
    bench: Path, job: Job, recipe: Recipe, survey: Survey, rows: int, hardware: Hardware
) -> Iterator[str]:
    try:
        result = json.loads(read_text(bench))
        speed, model, device = result["output_tokens_per_s"], result["model"], result["device"]
        prompt, length = (
            result[f"{kind}_tokens"] / result["samples"] for kind in ("prompt", "output")
        )
        hours_a_token = result.get("gpus", 1) / speed / 3600
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise Refusal(f"{bench} is not the output of `batchgen bench --json`: {error!r}") from error
    samples = survey.valid_samples(rows, recipe)
    tokens, most = (samples * np.minimum(survey.limits, top).mean() for top in (length, np.inf))
    hours = np.array([tokens, most]) * hours_a_token
    yield (
        f"GPU hours: about {_figure(hours[0], 3)} for {tokens:,.0f} output tokens, at "
        f"{speed:,.0f} tokens/s on {device}; {_figure(hours[1], 3)} if every sample ran to its "
        "limit at that speed"
    )
    yield from describe_bill(hours, hardware)
    token_bytes = TEXT_BYTES + ID_BYTES * recipe.token_ids + LOGPROB_BYTES * recipe.logprobs
    size = tokens * token_bytes + samples * STATISTICS_BYTES
    size += survey.kept_bytes * rows / survey.rows
    yield f"Output size: roughly {tqdm.format_sizeof(size, 'B')}"
    if model != job.text.model:
        yield f"Warning: the benchmark ran another model, {model}."
    if not recipe.rollout and not 2 / 3 < prompt / np.mean(survey.lengths) < 3 / 2:
        yield f"Warning: the benchmark's prompts had {prompt:,.0f} tokens. Run it on this input."


def _span(ends: Floats) -> str:
    return " to ".join(dict.fromkeys(_figure(end, 2) for end in ends))


def _figure(number: float, digits: int) -> str:
    return f"{float(f'{number:.{digits}g}'):,.12f}".rstrip("0").rstrip(".")
