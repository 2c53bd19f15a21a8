"""What a pipeline would do and cost.

Only the first stage's prompts can be built. A later one's are as long as its templates and the
columns that they read, and a column that a stage writes is as long as that stage's completions.
"""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from batchgen.engine.speculation.cost_model import Floats
from batchgen.inputs.cells import BadCell, CellReader
from batchgen.inputs.rewrites import Input
from batchgen.measure import plan
from batchgen.measure.cost import (
    Hardware,
    Scenario,
    describe_assumptions,
    describe_bill,
    describe_range,
    estimate_hours,
)
from batchgen.measure.survey import Survey, read_runs, survey_rows
from batchgen.pipeline.check import CheckedStage, check_stages
from batchgen.pipeline.definition import Pipeline
from batchgen.pipeline.output import check_output
from batchgen.prompts.builder import PromptBuilder
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.runtime.fit import USUAL_PROMPT
from batchgen.settings import Recipe
from batchgen.store.columns import kept_names, result_columns
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import count_rows, read_manifest
from batchgen.store.resume import recipe_differences

log = logging.getLogger(__name__)

JINJA_TAG = re.compile(r"\{\{.*?\}\}|\{%.*?%\}|\{#.*?#\}", re.DOTALL)
# The tokens in a cell are counted from its first characters, in a few rows of each run.
COUNTED_CHARACTERS, COUNTED_ROWS = 4000, 2


@dataclass
class Flow:
    """What a stage hands on, at one end of the range."""

    rows: int
    tokens: dict[str, float]  # in a cell of each column, on average


def plan_pipeline(pipeline: Pipeline, hardware: Hardware, shown: int) -> Iterator[str]:
    """Paragraphs for the user. Raises Refusal where a run would be refused."""
    check_output(pipeline)
    with TemporaryDirectory() as scratch:
        stages = check_stages(pipeline, Path(scratch))
        first, found = stages[0], stages[0].input
        assert found is not None
        stored = read_manifest(OutputFolder(first.job.output))
        date = stored.created if stored else datetime.now()
        rows = count_rows(found.shards, first.recipe)
        surveys = [survey_rows(first.checkpoint, found, first.recipe, date, shown)] * 2
        flows = [Flow(rows, _count_cells(first, found, rows))] * 2

    ranges: list[Floats] = []
    for number, checked in enumerate(stages, 1):
        stage, target, recipe = checked.stage, checked.checkpoint, checked.recipe
        stored = read_manifest(OutputFolder(stage.job.output))
        if stored and (differences := recipe_differences(stored.recipe, recipe)):
            log.warning("Stage `%s` was begun with other settings: %s.", stage.name, differences[0])
        yield f"=== Stage {number} of {len(stages)}: {stage.name}, with {stage.job.text.model}"
        with stage.blamed():
            if checked is first:
                yield from plan.describe_rows(surveys[0], target, recipe, rows)
            else:
                flows = [_taken(flow, recipe) for flow in flows]
                surveys = [_assume_prompts(checked, flow) for flow in flows]
                yield from _describe_later(recipe, surveys[1], flows[1].rows, shown)
            yield from plan.describe_memory(stage.job, target, recipe, surveys[1], hardware.gpu)
            ends = [
                Scenario.of(survey, target, recipe, flow.rows, low)
                for survey, flow, low in zip(surveys, flows, (True, False), strict=True)
            ]
            hours, lines = estimate_hours(
                stage.job, target, recipe, surveys[1], ends, hardware.priced
            )
        yield "\n".join(lines)
        ranges += [] if hours is None else [hours]
        flows = [_written(flow, checked, end) for flow, end in zip(flows, ends, strict=True)]

    if len(ranges) == len(stages):
        total = sum(ranges[1:], ranges[0])
        lines = [f"=== GPU hours in all: {describe_range(total, hardware.priced)}"]
        lines += [*describe_bill(total, hardware), *describe_assumptions(hardware)]
        lines.append("Each stage is taken to get every sample of the one before.")
        if any(checked.recipe.rollout for checked in stages):
            lines.append("A rollout counts as one call a sample, so it will likely cost more.")
        yield "\n".join(lines)


def _count_cells(first: CheckedStage, found: Input, rows: int) -> dict[str, float]:
    counts: dict[str, list[float]] = defaultdict(list)
    encode = partial(first.checkpoint.tokenizer.encode, add_special_tokens=False, verbose=False)
    for _, table in read_runs(found, rows, COUNTED_ROWS):
        for name in table.column_names:
            reader = CellReader({name: name}, first.recipe.edition)
            for cells in reader.rows(table):
                with suppress(BadCell, UnicodeError):
                    text = str(reader.values(cells)[name] or "")
                    start = text[:COUNTED_CHARACTERS].encode().decode()
                    counts[name].append(len(encode(start)) * len(text) / (len(start) or 1))
    return {name: fmean(own) for name, own in counts.items()}


def _taken(flow: Flow, recipe: Recipe) -> Flow:
    """A later stage's rows, after its splitting and its variants."""
    rows, tokens = flow.rows * (len(json.loads(recipe.prompt_variants or "{}")) or 1), flow.tokens
    if recipe.split_tokens and (size := tokens.get(column := str(recipe.document_column))):
        pieces = math.ceil(size / recipe.split_tokens)
        rows, tokens = rows * pieces, tokens | {column: size / pieces}
    return Flow(min(rows, recipe.max_examples or rows), tokens)


def _written(flow: Flow, checked: CheckedStage, end: Scenario) -> Flow:
    recipe = checked.recipe
    kept = kept_names(checked.schema, recipe).items()
    own = [*result_columns(recipe), recipe.text_column]
    own += [recipe.column("reasoning")] * bool(recipe.reasoning_tags)
    tokens = {new: flow.tokens.get(old, 0) for old, new in kept}
    return Flow(round(end.samples), tokens | dict.fromkeys(own, end.completion))


def _templates(recipe: Recipe) -> dict[str, str]:
    variants = json.loads(recipe.prompt_variants or "{}").items()
    own = recipe.prompt_template or f"{{{{ {recipe.prompt_column} }}}}"
    return {f"Variant {name}": source for name, source in variants} or {"Template": own}


def _assume_prompts(checked: CheckedStage, flow: Flow) -> Survey:
    recipe, target = checked.recipe, checked.checkpoint
    if recipe.rollout:
        return replace(Survey.assuming(USUAL_PROMPT, recipe), per_sample=True)
    plain = replace(recipe, system_template=None)
    builder, fixed = RequestBuilder(target.tokenizer, plain, datetime.now(), target.vocab), []
    for source in _templates(recipe).values():
        try:
            words = JINJA_TAG.sub("", (recipe.system_template or "") + source)
            fixed.append(len(builder.call(words.strip() or ".").tokens))
        except BadPrompt:
            fixed.append(recipe.max_model_len)
    prompts = PromptBuilder(recipe)
    length = fmean(fixed) + sum(flow.tokens.get(name, 0) for name in prompts.columns)
    return replace(Survey.assuming(length, recipe), per_sample=prompts.per_sample)


def _describe_later(recipe: Recipe, survey: Survey, rows: int, shown: int) -> Iterator[str]:
    if shown and not recipe.rollout:
        system = {"System": recipe.system_template or recipe.system_prompt}
        for title, source in (system | _templates(recipe)).items():
            if source:
                yield plan.printable(f"--- {title}\n{source}")
    about = "about" if recipe.split_tokens else "at most"
    lines = [f"Rows: {about} {rows:,}, for {rows * recipe.n:,} samples"]
    lines.append(plan.describe_sampling(recipe))
    yield "\n".join([*lines, *(plan.describe_rollout(survey, recipe) if recipe.rollout else ())])
