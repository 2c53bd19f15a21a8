"""Builds the prompts of some or all of a job's rows, to learn their lengths and failures."""

import logging
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial

import numpy as np
import pyarrow as pa

from batchgen.cluster.gpus import GPUS, Gpu
from batchgen.device.backend import choose_backend
from batchgen.inputs.shards import RowReader
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import Prompt, RequestBuilder
from batchgen.runtime.fit import Planner, Samples
from batchgen.runtime.job_input import Input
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
    whole: bool  # whether it covers every row
    rows: int = 0
    first: list[Prompt | BadPrompt] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # of the prompts that can be generated
    limits: list[int] = field(default_factory=list)  # of their completions
    cramped: int = 0  # with less room than their limit
    cut: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by their message without its numbers
    examples: dict[str, str] = field(default_factory=dict)
    kept_bytes: int = 0  # compressed


def survey_rows(
    target: Checkpoint, found: Input, recipe: Recipe, date: datetime, shown: int = 0
) -> Survey:
    """All the rows, or evenly spaced runs of them. The first `shown` keep their prompts."""
    request_builder = RequestBuilder(target.tokenizer, recipe, date, target.vocab)
    rows, kept = count_rows(found.shards, recipe), list(kept_names(found.schema, recipe))
    reader, codec, whole = RowReader(*found), pa.Codec("zstd"), rows <= RUNS * RUN_ROWS
    survey = Survey(whole)
    for start in (
        range(0, rows, RUN_ROWS) if whole else np.linspace(0, rows - RUN_ROWS, RUNS, dtype=int)
    ):
        table = reader.read(range(start, min(start + RUN_ROWS, rows)))
        for row, cells in enumerate(request_builder.rows(table), start):
            outcome: Prompt | BadPrompt
            try:
                outcome = prompt = request_builder.prompt(row, cells)
                room = recipe.max_model_len - len(prompt.tokens)
                survey.lengths.append(len(prompt.tokens))
                survey.limits.append(min(prompt.settings.max_tokens, room))
                survey.cramped += room < prompt.settings.max_tokens
                survey.cut += prompt.cut_characters > 0
            except BadPrompt as error:
                outcome, kind = error, re.sub(r"(over )?\d+", "", str(error))
                survey.failures[kind] += 1
                survey.examples.setdefault(kind, f"row {row}: {error}")
            if row < shown:
                survey.first.append(outcome)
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
    if (over := int((needs > tokens).sum())) or not found.whole:
        return (
            f"Warning: the KV cache would hold about {tokens:,} tokens, which is less than the "
            f"context of {context:,}. Of {found.rows:,} rows checked, {over:,} would not fit, and "
            f"the largest needs {needs.max(initial=0):,.0f}. A run does the others, then fails. "
            "Raise --kv-cache-memory-bytes or -tp, or lower --max-model-len to make them errors."
        )
    return None


def warn_of_small_cache(speed: SpeedSettings, prepared: Prepared, gpu: Gpu | None) -> None:
    manifest, target = prepared.manifest, prepared.target
    found = Input(prepared.paths, manifest.shards, manifest.schema)
    survey = partial(survey_rows, target, found, manifest.recipe, manifest.created)
    if warning := describe_small_cache(speed, target, manifest.recipe, gpu, survey):
        log.warning("%s", warning)
