"""The output's columns, and their values for a chunk's samples."""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.engine.request import Sample
from batchgen.engine.stops import split_thinking
from batchgen.inputs.json_values import with_companions
from batchgen.settings import Recipe
from batchgen.store.parts import MOST_COPIED_BYTES

SAMPLE_COLUMNS = {
    "row_index": pa.int64(),
    "sample_index": pa.int32(),
    "completion": pa.string(),
    "finish_reason": pa.string(),
    "error": pa.string(),
    "prompt_tokens": pa.int32(),
    "completion_tokens": pa.int32(),
    "cached_tokens": pa.int32(),
    "draft_tokens": pa.int32(),
    "accepted_tokens": pa.int32(),
    "decode_steps": pa.int32(),
    "first_token_seconds": pa.float32(),
    "seconds": pa.float32(),
    "completion_token_ids": pa.list_(pa.int32()),
}
# An input column that clashes with one of these is renamed only if the job writes that one.
EXTRA_COLUMNS = {
    "reasoning": pa.string(),
    "cut_characters": pa.int32(),
    "completion_logprobs": pa.list_(pa.float32()),
    "cumulative_logprob": pa.float64(),
    "choice_probability": pa.float64(),
}

TextOf = Callable[[list[int], bool], str]  # as `StopRules.text`


def build_part(
    inputs: pa.Table,
    rows: range,
    samples: list[Sample],
    recipe: Recipe,
    text_of: TextOf,
    kept: Mapping[int, Mapping[str, Any]],
) -> pa.Table:
    """Build a chunk's table from `samples`, which are ordered by row and then by sample index.

    `kept` holds, by sample number, the values to copy from an earlier round's part instead.
    """
    texts = [None if s.error else text_of(s.tokens, s.begins_thinking) for s in samples]
    computed: dict[str, Any] = {
        "row_index": np.repeat(rows, recipe.n),
        "sample_index": np.tile(np.arange(recipe.n), len(rows)),
        "completion": texts,
        "completion_tokens": [len(sample.tokens) for sample in samples],
        "completion_token_ids": [sample.tokens for sample in samples],
        "completion_logprobs": [sample.logprobs for sample in samples],
        "cumulative_logprob": [None if s.error else sum(s.logprobs) for s in samples],
    }
    if tags := recipe.reasoning_tags:
        pairs = [
            (None, None) if text is None else _split(text, sample, tags)
            for text, sample in zip(texts, samples, strict=True)
        ]
        computed["reasoning"], computed["completion"] = map(list, zip(*pairs, strict=True))
    if "choice_probability" in sample_columns(recipe):
        computed["choice_probability"] = [
            _label_probability(sample, recipe, text_of) if label in recipe.choice else None
            for label, sample in zip(computed["completion"], samples, strict=True)
        ]
    names = kept_names(inputs.schema, recipe)
    columns = _repeat_rows(inputs.select(list(names)), recipe.n).columns
    for name, kind in sample_columns(recipe).items():
        values = computed[name] if name in computed else [getattr(s, name) for s in samples]
        for number, written in kept.items():
            values[number] = written[name]
        columns.append(pa.array(values, kind))
    return pa.Table.from_arrays(columns, part_columns(inputs.schema, recipe))


def _split(text: str, sample: Sample, tags: Sequence[str]) -> tuple[str | None, str]:
    return split_thinking(text, tags, sample.begins_thinking, sample.continues_thought)


def _label_probability(sample: Sample, recipe: Recipe, text_of: TextOf) -> float:
    """The probability of the label's own tokens, without the thinking or the forced end token."""
    tokens, tags = sample.tokens, recipe.reasoning_tags
    end = len(tokens) - (tokens[-1] in recipe.end_tokens)

    def label_begun(count: int) -> bool:
        text = text_of(tokens[:count], sample.begins_thinking)
        return tags[1] in text and bool(_split(text, sample, tags)[1])

    thought = bool(tags) and label_begun(end)
    start = bisect_left(range(end), True, key=label_begun) - 1 if thought else 0
    return math.exp(sum(sample.logprobs[start:end]))


def sample_columns(recipe: Recipe) -> dict[str, pa.DataType]:
    wanted = {
        "completion_token_ids": recipe.token_ids,
        "reasoning": recipe.reasoning_tags,
        "cut_characters": recipe.truncate_documents,
        "completion_logprobs": recipe.logprobs,
        "cumulative_logprob": recipe.logprobs,
        "choice_probability": recipe.logprobs and recipe.choice and recipe.edition > 1,
    }
    return {k: kind for k, kind in (SAMPLE_COLUMNS | EXTRA_COLUMNS).items() if wanted.get(k, True)}


def part_columns(input_schema: pa.Schema, recipe: Recipe) -> list[str]:
    return [*kept_names(input_schema, recipe).values(), *sample_columns(recipe)]


def kept_names(input_schema: pa.Schema, recipe: Recipe) -> dict[str, str]:
    """Map each kept input column to its name in a part. A clash gets `input_` prefixes."""
    ours = {*SAMPLE_COLUMNS, *sample_columns(recipe)}
    taken, kept = {*ours, *input_schema.names}, {}
    for original in input_schema.names:
        name = original
        if name in ours:
            while name in taken:
                name = f"input_{name}"
            taken.add(name)
        if recipe.keep_columns is None or original in recipe.keep_columns:
            kept[original] = name
    return with_companions(kept, input_schema.names)


def _repeat_rows(table: pa.Table, times: int) -> pa.Table:
    if times == 1 or not table.num_columns:
        return table
    # `take` has no kernel for string_view and similar types, while slices work for every type.
    rows = (table.slice(row, 1) for row in range(len(table)))
    repeated = pa.concat_tables(row for row in rows for _ in range(times))
    small = table.get_total_buffer_size() * times <= MOST_COPIED_BYTES
    return repeated.combine_chunks() if small else repeated
