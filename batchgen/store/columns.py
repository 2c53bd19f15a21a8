"""The output's columns, and their values for a chunk's samples.

A sample's column has a plain name, such as `finish_reason`, and is stored as `Recipe.column` of it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import starmap
from typing import Any

import numpy as np
import pyarrow as pa

from batchgen.engine.request import Sample
from batchgen.engine.stops import split_thinking
from batchgen.inputs.json_values import dump, with_companions
from batchgen.prompts.chats import Tools
from batchgen.prompts.tool_calls import parse_tool_calls
from batchgen.settings import Recipe
from batchgen.store.json_types import JSON, arrow_type, build_array, to_cell
from batchgen.store.parts import MOST_COPIED_BYTES

CALLED = pa.struct({"name": pa.string(), "arguments": JSON})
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
    "completion_text": pa.string(),
    "top_token_ids": pa.list_(pa.list_(pa.int32())),
    "top_logprobs": pa.list_(pa.list_(pa.float32())),
    "prompt_token_ids": pa.list_(pa.int32()),
    "prompt_logprobs": pa.list_(pa.float32()),
    "tool_calls": pa.list_(pa.struct({"id": pa.string(), "type": pa.string(), "function": CALLED})),
    "calls": pa.int32(),
}

TextOf = Callable[[list[int], bool], str]  # as `StopRules.text`


def build_part(
    inputs: pa.Table,
    rows: range,
    samples: list[Sample],
    recipe: Recipe,
    text_of: TextOf,
    kept: Mapping[int, Mapping[str, Any]],
    tools: Iterable[Tools | None] = (),
) -> pa.Table:
    """Build a chunk's table from `samples`, which are ordered by row and then by sample index.

    `kept` holds, by sample number and stored name, the values to copy from an earlier round's part.
    `tools` has each sample's, if the job parses tool calls.
    """
    computed = _results(samples, recipe) if recipe.rollout else _texts(samples, recipe, text_of)
    if "tool_calls" in plain_columns(recipe):
        texts = computed.get("completion_text", computed["completion"])
        computed["tool_calls"] = list(starmap(_tool_calls, zip(texts, tools, strict=True)))
    computed["row_index"] = np.repeat(rows, recipe.n)
    computed["sample_index"] = np.tile(np.arange(recipe.n), len(rows))
    stored = {recipe.column(name): values for name, values in computed.items()}
    stored |= {
        recipe.column(name): [getattr(sample, name) for sample in samples]
        for name in plain_columns(recipe)
        if name not in computed and name != "completion"
    }
    names = kept_names(inputs.schema, recipe)
    columns = _repeat_rows(inputs.select(list(names)), recipe.n).columns
    for name, kind in sample_columns(recipe).items():
        for number, written in kept.items():
            stored[name][number] = written[name]
        columns.append(build_array(stored[name], kind))
    return pa.Table.from_arrays(columns, part_columns(inputs.schema, recipe))


def _results(samples: list[Sample], recipe: Recipe) -> dict[str, Any]:
    kind = plain_columns(recipe)["completion"]
    cells = [None if s.result is None else to_cell(s.result, kind) for s in samples]
    if not _spreads(recipe, kind):
        return {"completion": cells}
    return {field.name: [cell and cell[field.name] for cell in cells] for field in kind}


def _texts(samples: list[Sample], recipe: Recipe, text_of: TextOf) -> dict[str, Any]:
    # JSON that its column can't hold is an error that keeps its text.
    failed = [bool(s.error) and not (recipe.parse_json and s.tokens) for s in samples]
    texts = [
        None if has_failed else text_of(s.tokens, s.begins_thinking)
        for s, has_failed in zip(samples, failed, strict=True)
    ]
    computed: dict[str, Any] = {
        "completion": texts,
        "completion_token_ids": [sample.tokens for sample in samples],
        "completion_logprobs": [sample.logprobs for sample in samples],
        "cumulative_logprob": [None if s.error else sum(s.logprobs) for s in samples],
        # Nothing predicts a prompt's first token.
        "prompt_logprobs": [s.prompt_token_ids and [None, *s.prompt_logprobs] for s in samples],
    }
    if tags := recipe.reasoning_tags:
        pairs = [
            (None, None) if text is None else _split(text, sample, tags)
            for text, sample in zip(texts, samples, strict=True)
        ]
        computed["reasoning"], computed["completion"] = map(list, zip(*pairs, strict=True))
    if "choice_probability" in plain_columns(recipe):
        computed["choice_probability"] = [
            _label_probability(sample, recipe, text_of) if label in recipe.choice else None
            for label, sample in zip(computed["completion"], samples, strict=True)
        ]
    if recipe.parse_json:
        kind, answers = plain_columns(recipe)["completion"], computed["completion"]
        computed["completion_text"] = answers
        computed["completion"] = [
            to_cell(answer, kind, other_keys=True) if sample.finish_reason == "stop" else None
            for answer, sample in zip(answers, samples, strict=True)
        ]
    return computed


def _tool_calls(text: str | None, tools: Tools | None) -> Any:
    calls = text and parse_tool_calls(text, tools)[1]
    return to_cell(dump(calls), EXTRA_COLUMNS["tool_calls"]) if calls else None


def answer_of(sample: Sample, recipe: Recipe, text_of: TextOf) -> str:
    """A finished sample's text after any thinking."""
    text = text_of(sample.tokens, sample.begins_thinking)
    return _split(text, sample, recipe.reasoning_tags)[1] if recipe.reasoning_tags else text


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


def plain_columns(recipe: Recipe) -> dict[str, pa.DataType]:
    """The sample's columns by their plain names. A rollout's result is `completion`."""
    wanted = {
        "completion_token_ids": recipe.token_ids,
        "reasoning": recipe.reasoning_tags,
        "cut_characters": recipe.truncate_documents,
        "completion_logprobs": recipe.logprobs,
        "cumulative_logprob": recipe.logprobs,
        "choice_probability": recipe.logprobs and recipe.choice and recipe.edition > 1,
        "completion_text": recipe.parse_json,
        **dict.fromkeys(("top_token_ids", "top_logprobs"), recipe.top_logprobs),
        **dict.fromkeys(("prompt_token_ids", "prompt_logprobs"), recipe.prompt_logprobs),
        "tool_calls": recipe.tool_calls,
        "calls": False,
    }
    if recipe.rollout:
        wanted = {name: name == "calls" for name in wanted}
    columns = {k: v for k, v in (SAMPLE_COLUMNS | EXTRA_COLUMNS).items() if wanted.get(k, True)}
    if schema := recipe.result_schema or (recipe.json_schema if recipe.parse_json else None):
        columns["completion"] = _cached_type(schema)
    return columns


_cached_type = lru_cache(16)(arrow_type)


def _spreads(recipe: Recipe, kind: pa.DataType) -> bool:
    """Whether the keys of a rollout's result are columns of their own."""
    return bool(recipe.rollout) and recipe.output_column is None and pa.types.is_struct(kind)


def result_columns(recipe: Recipe) -> dict[str, pa.DataType]:
    """The columns that hold the completion, or what a rollout returned, by their stored names."""
    kind = plain_columns(recipe)["completion"]
    if _spreads(recipe, kind):
        return {field.name: field.type for field in kind}
    return {recipe.column("completion"): kind}


def sample_columns(recipe: Recipe) -> dict[str, pa.DataType]:
    """The sample's columns by their stored names."""
    columns: dict[str, pa.DataType] = {}
    for name, kind in plain_columns(recipe).items():
        columns |= result_columns(recipe) if name == "completion" else {recipe.column(name): kind}
    return columns


def part_schema(input_schema: pa.Schema, recipe: Recipe) -> pa.Schema:
    kept = kept_names(input_schema, recipe).items()
    inputs = [(new, input_schema.field(old).type) for old, new in kept]
    return pa.schema([*inputs, *sample_columns(recipe).items()])


def part_columns(input_schema: pa.Schema, recipe: Recipe) -> list[str]:
    return [*kept_names(input_schema, recipe).values(), *sample_columns(recipe)]


def kept_names(input_schema: pa.Schema, recipe: Recipe) -> dict[str, str]:
    """Map each kept input column to its name in a part. A clash gets `input_` prefixes."""
    ours = set(sample_columns(recipe))
    if recipe.output_column is None and not recipe.rollout:
        ours |= SAMPLE_COLUMNS.keys()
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
