"""Builds the prompts of some or all of a job's rows, to learn their lengths and failures."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from batchgen.cluster.gpus import GPUS, Gpu
from batchgen.device.backend import choose_backend
from batchgen.engine.request import Tokens
from batchgen.inputs.rewrites import Input
from batchgen.inputs.shards import RowReader
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import Prompt, RequestBuilder
from batchgen.runtime.fit import USUAL_PROMPT, Planner, Samples
from batchgen.runtime.prepare import Prepared
from batchgen.settings import Recipe, SpeedSettings
from batchgen.store.columns import kept_names
from batchgen.store.manifest import count_rows
from batchgen_kernels.attention import PAGE_SIZE

log = logging.getLogger(__name__)

# Runs of consecutive rows, since reaching a row can mean decoding its whole row group.
RUNS, RUN_ROWS = 50, 100


@dataclass
class Survey:
    whole: bool  # whether it covers every prompt
    assumed: bool = False  # whether the lengths are a guess, as no prompt can be built yet
    per_sample: bool = False  # whether a row's samples have prompts of their own
    rows: int = 0
    first: list[tuple[str, Prompt | BadPrompt]] = field(default_factory=list)  # with their names
    lengths: list[int] = field(default_factory=list)  # of the prompts that can be generated
    limits: list[int] = field(default_factory=list)  # of their completions
    common: Tokens | None = None  # what they all begin with
    cramped: int = 0  # with less room than their limit
    cut: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by their message without its numbers
    examples: dict[str, str] = field(default_factory=dict)
    kept_bytes: int = 0  # compressed

    @classmethod
    def assuming(cls, length: float, recipe: Recipe) -> Self:
        """For prompts of about this length, as far as the context leaves a completion room."""
        context = recipe.max_model_len
        length = max(min(round(length), context - min(recipe.max_tokens, context // 2)), 1)
        limit = min(recipe.max_tokens, context - length)
        return cls(whole=False, assumed=True, rows=1, lengths=[length], limits=[limit])

    @property
    def prompts(self) -> int:
        return len(self.lengths) + self.failures.total()

    def valid_samples(self, rows: int, recipe: Recipe) -> float:
        return rows * recipe.n * len(self.lengths) / self.prompts

    def fresh_share(self, recipe: Recipe) -> float:
        """How much of a prompt is computed, if the prefix cache gives the rest."""
        if self.common is None or recipe.prompt_logprobs:
            return 1 if self.per_sample or recipe.prompt_logprobs else 1 / recipe.n
        # The last page is computed even if it is cached.
        mean = float(np.mean(self.lengths))
        own = (mean - len(self.common)) / (1 if self.per_sample else recipe.n)
        return min(max(own, PAGE_SIZE) / mean, 1)

    def sizes(self, recipe: Recipe) -> Samples:
        """A guessed length is no reason to refuse a job, so it doesn't count for the longest."""
        needs = np.add(0 if self.assumed else self.lengths, self.limits)
        prompt, completion = float(np.mean(self.lengths)), float(np.mean(self.limits))
        return Samples(prompt, completion, int(needs.max()), recipe.max_model_len)

    def add(self, prompt: Prompt, context: int) -> None:
        tokens, limit = prompt.tokens, prompt.settings.max_tokens
        self.lengths.append(len(tokens))
        self.limits.append(min(limit, context - len(tokens)))
        self.cramped += context - len(tokens) < limit
        self.cut += prompt.cut_characters > 0
        common = (tokens if self.common is None else self.common)[: len(tokens)]
        self.common = common[: np.append(common == tokens[: len(common)], False).argmin()]


def read_runs(found: Input, rows: int, run_rows: int = RUN_ROWS) -> Iterator[tuple[int, pa.Table]]:
    """All the rows, or evenly spaced runs of them, each with the index of its first row."""
    reader, whole = RowReader(*found), rows <= RUNS * run_rows
    starts = range(0, rows, run_rows) if whole else np.linspace(0, rows - run_rows, RUNS, dtype=int)
    for start in map(int, starts):
        yield start, reader.read(range(start, min(start + run_rows, rows)))


def survey_rows(
    target: Checkpoint, found: Input, recipe: Recipe, date: datetime, shown: int = 0
) -> Survey:
    """The first `shown` prompts are kept. A rollout is taken to make one usual call a sample."""
    rows, kept = count_rows(found.shards, recipe), list(kept_names(found.schema, recipe))
    codec, most = pa.Codec("zstd"), RUNS * RUN_ROWS
    if recipe.rollout:
        survey = replace(Survey.assuming(USUAL_PROMPT, recipe), rows=0, per_sample=True)
    else:
        builder = RequestBuilder(target.tokenizer, recipe, date, target.vocab)
        prompts = recipe.n if builder.per_sample else 1  # for each row
        survey = Survey(rows * prompts <= most, per_sample=builder.per_sample)
        checked = min(prompts, max(most // rows, 1))
    for start, table in read_runs(found, rows):
        for row, cells in enumerate(() if recipe.rollout else builder.rows(table), start):
            # If not all of a row's samples can be checked, the rows take different ones.
            for index in sorted((row + np.arange(checked) * prompts // checked) % prompts):
                name = f"{row}, sample {index}" if survey.per_sample else str(row)
                outcome: Prompt | BadPrompt
                try:
                    outcome = builder.prompt(row, cells, int(index))
                    survey.add(outcome, recipe.max_model_len)
                except BadPrompt as error:
                    outcome, kind = error, re.sub(r"(over )?\d+", "", str(error))
                    survey.failures[kind] += 1
                    survey.examples.setdefault(kind, f"row {name}: {error}")
                if max(row, len(survey.first)) < shown:
                    survey.first.append((name, outcome))
        survey.rows += len(table)
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.select(kept).schema) as writer:
            writer.write_table(table.select(kept))
        survey.kept_bytes += codec.compress(stream.getvalue()).size
    return survey


def describe_small_cache(
    speed: SpeedSettings,
    target: Checkpoint,
    recipe: Recipe,
    gpu: Gpu | None,
    survey: Callable[[], Survey],
) -> str | None:
    """A warning if a row may be too large for the KV cache. Only then are rows surveyed."""
    context = recipe.max_model_len
    if gpu is None:
        if speed.kv_cache_memory_bytes is None:
            return None
        gpu = next(iter(GPUS.values()))._replace(memory=2**60)  # The flag alone sets the size.
    if speed.device == "cpu":
        speed = replace(speed, dtype=str(choose_backend(speed).dtype).removeprefix("torch."))
    planner = Planner(target, speed, recipe, gpu, Samples(1, 1, 1, context))
    tokens = planner.fit(speed.tensor_parallel_size).pool_tokens // PAGE_SIZE * PAGE_SIZE
    if tokens >= context:
        return None
    found = survey()
    needs = np.add(found.lengths, found.limits)
    if not (over := int((needs > tokens).sum())) and found.whole:
        return None
    checked = (
        f"Of {found.prompts:,} {'samples' if found.per_sample else 'rows'} checked, {over:,} would "
        f"not fit, and the largest needs {needs.max(initial=0):,.0f}."
    )
    return (
        f"Warning: the KV cache would hold about {tokens:,} tokens, which is less than the "
        f"context of {context:,}. {'A sample may not fit.' if found.assumed else checked} A run "
        "does the others, then fails. Raise --kv-cache-memory-bytes or -tp, or lower "
        "--max-model-len to make them errors."
    )


def warn_of_small_cache(speed: SpeedSettings, prepared: Prepared, gpu: Gpu | None) -> None:
    manifest, target = prepared.manifest, prepared.target
    found = Input(prepared.paths, manifest.shards, manifest.schema)
    survey = partial(survey_rows, target, found, manifest.recipe, manifest.created)
    if warning := describe_small_cache(speed, target, manifest.recipe, gpu, survey):
        log.warning("%s", warning)
