"""Resolves and checks the settings that decide the output's columns."""

from dataclasses import replace

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.columns import PIECE_COLUMNS
from batchgen.inputs.json_values import COMPANION
from batchgen.settings import Recipe
from batchgen.store.columns import plain_columns, result_columns


def resolve_outputs(recipe: Recipe, schema: pa.Schema) -> Recipe:
    """Add what the output's flags imply. `schema` is the input's."""
    _check_output_column(recipe)
    if recipe.rollout:
        _check_result_keys(recipe)
    if recipe.parse_json and not recipe.json_schema:
        raise Refusal(
            "--parse-json needs --json-schema, which gives the column its type."
            + " The rows' own schemas could each give another." * bool(recipe.json_schema_column)
        )
    if recipe.max_tokens == 0:
        if not recipe.prompt_logprobs:
            raise Refusal("--max-tokens 0 generates nothing, so it needs --prompt-logprobs.")
        if recipe.constrained or recipe.json_schema_column:
            raise Refusal("--max-tokens 0 leaves no room for structured output.")
    logprobs = recipe.logprobs or recipe.top_logprobs > 0
    has_tools = bool(recipe.tools_column or recipe.chat_tools_column) and recipe.edition > 1
    return replace(
        recipe,
        logprobs=logprobs,
        token_ids=recipe.token_ids or logprobs,
        tool_calls=has_tools and not recipe.rollout,
    )


def _check_output_column(recipe: Recipe) -> None:
    if (name := recipe.output_column) is None:
        return
    reserved = name.endswith(COMPANION) or (recipe.split_tokens and name in PIECE_COLUMNS)
    if reserved or not name or name != name.strip() or not name.isprintable():
        raise Refusal(f"--output-column can't be {name!r}. Choose a name such as answer.")


def _check_result_keys(recipe: Recipe) -> None:
    ours = {name for name in plain_columns(recipe) if name != "completion"}
    for name in result_columns(recipe) if recipe.output_column is None else ():
        if name.lower() in ours or name.endswith(COMPANION):
            raise Refusal(
                f"{recipe.rollout} returns the key {name!r}, which is one of batchgen's own "
                "columns. Rename it, or give --output-column to keep the result in one column."
            )
