"""What a job would do and cost, found without its model's weights."""

import json
import logging
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from batchgen.cluster.gpus import GPUS
from batchgen.distributed.sharding import check_sharded
from batchgen.errors import Refusal
from batchgen.inputs.text_files import read_text
from batchgen.measure.survey import Survey, describe_small_cache, survey_rows
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.documents import truncate_middle
from batchgen.runtime.fit import Planner, Samples
from batchgen.runtime.job_input import Input, open_input
from batchgen.runtime.model_settings import sampling_rules
from batchgen.runtime.prepare import open_checkpoint
from batchgen.runtime.recipe import resolve_recipe
from batchgen.settings import Job, Recipe
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.manifest import Manifest, count_rows, read_manifest
from batchgen.store.resume import check_new_output, recipe_differences

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 2000
# In a part, after compression.
TEXT_BYTES, ID_BYTES, LOGPROB_BYTES, STATISTICS_BYTES = 1.5, 1.5, 4.5, 25


def plan_job(job: Job, gpu: str | None, bench: Path | None, shown: int) -> Iterator[str]:
    """Paragraphs for the user. Raises Refusal where a run would be refused."""
    folder = OutputFolder(job.output)
    check_new_output(folder)
    with TemporaryDirectory() as temporary:
        staging, stored = Path(temporary, STAGING), read_manifest(folder)
        try:
            target, found, recipe = _resolve(job, staging, stored)
        except Refusal as refusal:
            if stored is None:
                raise
            target, found, recipe = _resolve(job, staging, stored := None)
            log.warning("This plan is for a new --output. %s", refusal)
        sampling_rules(recipe, target)
        date = stored.created if stored else datetime.now()
        rows, survey = (
            count_rows(found.shards, recipe),
            survey_rows(target, found, recipe, date, shown),
        )

    for row, prompt in enumerate(survey.first):
        if isinstance(prompt, BadPrompt):
            yield f"--- Row {row} would be an error: {prompt}"
        else:
            words = target.tokenizer.decode(
                prompt.tokens.tolist(), clean_up_tokenization_spaces=False
            )
            words = _printable(truncate_middle(words, SHOWN_CHARACTERS))
            yield f"--- Row {row}, {len(prompt.tokens):,} tokens\n{words}"
    yield "\n".join(_describe_rows(survey, rows, recipe))
    if not survey.lengths:
        raise Refusal("None of these rows can be generated.")
    if warning := describe_small_cache(
        job.speed, target, recipe, GPUS.get(gpu or ""), lambda: survey
    ):
        yield warning
    if gpu is not None:
        yield "\n".join(_describe_fit(job, recipe, target, survey, gpu))
    if bench is not None:
        yield "\n".join(_describe_cost(bench, job, recipe, survey, rows))


def _resolve(job: Job, staging: Path, stored: Manifest | None) -> tuple[Checkpoint, Input, Recipe]:
    """As `run` would. A job that has begun keeps its commit and its edition's prompts."""
    target = open_checkpoint(job.text, stored)
    check_sharded(target.config, job.speed.tensor_parallel_size)
    found = open_input(job.inputs, job.text, lambda: target, staging, job.output, stored)
    recipe = resolve_recipe(job.text, target, found.schema)
    if stored and (differences := recipe_differences(stored.recipe, recipe)):
        raise Refusal(f"{job.output} was begun with other settings: {differences[0]}.")
    return target, found, recipe


def _printable(text: str) -> str:
    """A row's control characters must not reach the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _describe_rows(survey: Survey, rows: int, recipe: Recipe) -> Iterator[str]:
    def share(count: int) -> str:
        about = "" if survey.rows == rows or not count else "about "
        return f"{about}{round(count * rows / survey.rows):,} ({count / survey.rows:.1%})"

    checked = "all" if survey.rows == rows else f"{survey.rows:,} evenly spaced"
    yield f"Rows: {rows:,}, for {rows * recipe.n:,} samples; {checked} rows were checked"
    yield "Sampling: " + ", ".join(f"{k} {v}" for k, v in vars(recipe.sampling).items())
    if survey.lengths:
        low, middle, high, most = np.percentile(survey.lengths, (0, 50, 99, 100))
        yield (
            f"Prompt tokens: least {low:,.0f}, median {middle:,.0f}, 99th percentile {high:,.0f}, "
            f"most {most:,.0f}, in a context of {recipe.max_model_len:,}"
        )
    if recipe.truncate_documents:
        yield f"Rows whose document is cut: {share(survey.cut)}"
    yield f"Rows with less room than --max-tokens: {share(survey.cramped)}"
    yield f"Rows that would be errors: {share(survey.failures.total())}"
    for kind, count in survey.failures.most_common(5):
        yield f"  {share(count)}, such as {survey.examples[kind]}"


def _describe_fit(
    job: Job, recipe: Recipe, target: Checkpoint, survey: Survey, gpu: str
) -> Iterator[str]:
    needs = np.add(survey.lengths, survey.limits)
    samples = Samples(
        float(np.mean(survey.lengths)),
        float(np.mean(survey.limits)),
        int(needs.max()),
        recipe.max_model_len,
    )
    planner = Planner(target, job.speed, job.text, GPUS[gpu], samples)
    fit = planner.check()
    yield (
        f"The model fits {planner.describe(fit)}. The KV cache would hold about "
        f"{fit.pool_tokens:,} tokens, which is {fit.pool_tokens / needs.mean():,.0f} samples at "
        "their full length."
    )
    options = planner.options
    for option in options:
        share = option.tokens_per_second / max(other.tokens_per_second for other in options)
        yield (
            f"  -tp {option.ranks}: {option.requests:,.0f} requests at once, and {share:.0%} of "
            "the best throughput a GPU"
        )
    yield planner.advice()


def _describe_cost(
    bench: Path, job: Job, recipe: Recipe, survey: Survey, rows: int
) -> Iterator[str]:
    try:
        result = json.loads(read_text(bench))
        speed, model, device = result["output_tokens_per_s"], result["model"], result["device"]
        prompt, length = (
            result[f"{kind}_tokens"] / result["samples"] for kind in ("prompt", "output")
        )
        seconds_a_token = result.get("gpus", 1) / speed
    except (ValueError, LookupError, TypeError, ZeroDivisionError) as error:
        raise Refusal(f"{bench} is not the output of `batchgen bench --json`: {error!r}") from error
    samples = rows * recipe.n * len(survey.lengths) / survey.rows
    tokens, most = (samples * np.minimum(survey.limits, top).mean() for top in (length, np.inf))
    yield (
        f"GPU hours: about {_hours(tokens * seconds_a_token)} for {tokens:,.0f} output tokens, at "
        f"{speed:,.0f} tokens/s on {device}; {_hours(most * seconds_a_token)} if every sample ran "
        "to its limit at that speed"
    )
    token_bytes = TEXT_BYTES + ID_BYTES * recipe.token_ids + LOGPROB_BYTES * recipe.logprobs
    size = tokens * token_bytes + samples * STATISTICS_BYTES
    size += survey.kept_bytes * rows / survey.rows
    yield f"Output size: roughly {tqdm.format_sizeof(size, 'B')}"
    if model != job.text.model:
        yield f"Warning: the benchmark ran another model, {model}."
    if not 2 / 3 < prompt / np.mean(survey.lengths) < 3 / 2:
        yield f"Warning: the benchmark's prompts had {prompt:,.0f} tokens. Run it on this input."


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.0f}" if seconds > 360_000 else f"{seconds / 3600:.3g}"
