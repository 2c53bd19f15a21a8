"""What a job would do and cost, found without its model's weights."""

import logging
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from batchgen.cluster.gpus import Gpu
from batchgen.distributed.sharding import check_sharded
from batchgen.errors import Refusal
from batchgen.inputs.rewrites import Input
from batchgen.measure.cost import (
    Hardware,
    Scenario,
    describe_assumptions,
    describe_bench,
    describe_bill,
    estimate_hours,
)
from batchgen.measure.survey import Survey, describe_small_cache, survey_rows
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.documents import truncate_middle
from batchgen.runtime.fit import Planner
from batchgen.runtime.job_input import open_input
from batchgen.runtime.model_settings import sampling_rules
from batchgen.runtime.prepare import open_checkpoint
from batchgen.runtime.recipe import resolve_recipe
from batchgen.runtime.rollout_settings import accept_change
from batchgen.settings import Job, Recipe
from batchgen.store.columns import result_columns
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.manifest import Manifest, count_rows, read_manifest
from batchgen.store.resume import check_new_output, recipe_differences

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 2000


def plan_job(job: Job, hardware: Hardware, bench: Path | None, shown: int) -> Iterator[str]:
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

    yield from describe_rows(survey, target, recipe, rows)
    yield from describe_memory(job, target, recipe, survey, hardware.gpu)
    if bench is not None:
        yield "\n".join(describe_bench(bench, job, recipe, survey, rows, hardware))
        return
    ends = [Scenario.of(survey, target, recipe, rows, low) for low in (True, False)]
    hours, lines = estimate_hours(job, target, recipe, survey, ends, hardware.priced)
    if hours is not None:
        lines += [*describe_bill(hours, hardware), *describe_assumptions(hardware)]
    yield "\n".join(lines)


def _resolve(job: Job, staging: Path, stored: Manifest | None) -> tuple[Checkpoint, Input, Recipe]:
    """As `run` would. A job that has begun keeps its commit and its edition's prompts."""
    target = open_checkpoint(job.text, stored)
    check_sharded(target.config, job.speed.tensor_parallel_size)
    found = open_input(job.inputs, job.text, lambda: target, staging, job.output, stored)
    recipe = resolve_recipe(job.text, target, found.schema)
    recipe = accept_change(recipe, OutputFolder(job.output), stored, job.safeguards.rollout_changed)
    if stored and (differences := recipe_differences(stored.recipe, recipe)):
        raise Refusal(f"{job.output} was begun with other settings: {differences[0]}.")
    return target, found, recipe


def printable(text: str) -> str:
    """Shortened, and without the control characters, which must not reach the terminal."""
    text = truncate_middle(text, SHOWN_CHARACTERS)
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def describe_rows(survey: Survey, target: Checkpoint, recipe: Recipe, rows: int) -> Iterator[str]:
    for name, prompt in survey.first:
        if isinstance(prompt, BadPrompt):
            yield f"--- Row {name} would be an error: {prompt}"
        else:
            tokens = prompt.tokens.tolist()
            words = target.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            yield f"--- Row {name}, {len(tokens):,} tokens\n{printable(words)}"
    counts = f"Rows: {rows:,}, for {rows * recipe.n:,} samples"
    if recipe.rollout:
        yield "\n".join([counts, describe_sampling(recipe), *describe_rollout(survey, recipe)])
        return
    checked = "all" if survey.whole else f"{survey.prompts:,} evenly spaced"
    counts += f"; {checked} {'samples' if survey.per_sample else 'rows'} were checked"
    yield "\n".join([counts, describe_sampling(recipe), *_describe_prompts(survey, rows, recipe)])
    if not survey.lengths:
        raise Refusal("None of these rows can be generated.")


def describe_sampling(recipe: Recipe) -> str:
    return "Sampling: " + ", ".join(f"{k} {v}" for k, v in vars(recipe.sampling).items())


def describe_rollout(survey: Survey, recipe: Recipe) -> Iterator[str]:
    yield f"The function {recipe.rollout} makes its prompts as it runs, so none can be shown."
    yield "The result's columns:"
    for name, kind in result_columns(recipe).items():
        yield printable(f"  {name}: {kind}")
    yield (
        f"The figures below are for one call a sample, with {survey.lengths[0]:,} tokens in and up "
        f"to {survey.limits[0]:,} out. Multiply them by the calls that a sample makes."
    )


def _describe_prompts(survey: Survey, rows: int, recipe: Recipe) -> Iterator[str]:
    noun, total = ("Samples", rows * recipe.n) if survey.per_sample else ("Rows", rows)

    def share(count: int) -> str:
        about = "" if survey.whole or not count else "about "
        return f"{about}{round(count * total / survey.prompts):,} ({count / survey.prompts:.1%})"

    if survey.lengths:
        low, middle, high, most = np.percentile(survey.lengths, (0, 50, 99, 100))
        yield (
            f"Prompt tokens: least {low:,.0f}, median {middle:,.0f}, 99th percentile {high:,.0f}, "
            f"most {most:,.0f}, in a context of {recipe.max_model_len:,}"
        )
    if recipe.truncate_documents:
        yield f"{noun} whose document is cut: {share(survey.cut)}"
    yield f"{noun} with less room than --max-tokens: {share(survey.cramped)}"
    yield f"{noun} that would be errors: {share(survey.failures.total())}"
    for kind, count in survey.failures.most_common(5):
        yield f"  {share(count)}, such as {survey.examples[kind]}"


def describe_memory(
    job: Job, target: Checkpoint, recipe: Recipe, survey: Survey, gpu: Gpu | None
) -> Iterator[str]:
    if warning := describe_small_cache(job.speed, target, recipe, gpu, lambda: survey):
        yield warning
    if gpu is not None:
        sizes = survey.sizes(recipe)
        planner = Planner(target, job.speed, recipe, gpu, sizes)
        yield "\n".join(_describe_fit(planner, sizes.prompt + sizes.completion))


def _describe_fit(planner: Planner, length: float) -> Iterator[str]:
    fit = planner.check()
    yield (
        f"The model fits {planner.describe(fit)}. The KV cache would hold about "
        f"{fit.pool_tokens:,} tokens, which is {fit.pool_tokens / length:,.0f} samples at "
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
