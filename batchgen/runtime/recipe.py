"""Resolves the text settings against a model and an input."""

import json
import logging
import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.inputs import columns
from batchgen.inputs.text_files import read_text
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.advice import left_out
from batchgen.prompts.detokenizer import Detokenizer
from batchgen.prompts.template import PromptTemplate
from batchgen.runtime.model_settings import model_settings
from batchgen.settings import PinnedSettings, Recipe, TextSettings
from batchgen.settings.declaration import flag_of

log = logging.getLogger(__name__)

MOST_SAMPLES = 10**6  # of one row
GRAMMARS = ("json_schema", "regex", "choice")
# Of the settings in a group, at most one may be given.
EXCLUSIVE = (
    ("prompt_column", "prompt_template"),
    ("continue_final_message", "drop_final_message"),
    *((*GRAMMARS, other) for other in ("stop", "ignore_eos", "min_tokens")),
)
FOR_CHATS = ("system_prompt", "chat_template_kwargs", "continue_final_message", "tools_column")
# Arguments of `apply_chat_template` itself, which never reach the template.
RESERVED_KWARGS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
    *("max_length", "messages", "padding", "return_dict", "return_tensors", "tokenize"),
    "truncation",
}


def resolve_recipe(text: TextSettings, checkpoint: Checkpoint, schema: pa.Schema) -> Recipe:
    if text.n > MOST_SAMPLES and checkpoint.edition > 1:
        raise Refusal(
            f"--n can be at most {MOST_SAMPLES:,}, since a worker holds all of a row's samples in "
            "memory. For more, repeat the row."
        )
    tokenizer = checkpoint.tokenizer
    templated = bool(tokenizer.chat_template) and not text.no_chat_template
    _check_together(text, templated)
    decided = model_settings(text, checkpoint)
    context = decided["max_model_len"]
    if text.truncate_documents and text.max_tokens >= context:
        raise Refusal(f"--truncate-documents needs --max-tokens below the context of {context}.")

    end_tokens = set() if text.ignore_eos else checkpoint.end_tokens
    # A special token that is a stop string ends a sample on the device, by its id. With thinking
    # it is searched for on the host like any other, since it counts only in the answer.
    if not text.reasoning or checkpoint.edition == 1:
        added = tokenizer.added_tokens_decoder.items()
        end_tokens |= {i for i, token in added if token.special and token.content in text.stop}

    values = {f.name: getattr(text, f.name) for f in fields(PinnedSettings)}
    values |= {
        "chat_template": tokenizer.get_chat_template() if templated else None,
        "chat_template_kwargs": _chat_template_kwargs(text),
        "json_schema": text.json_schema
        and json.dumps(_json_object(text.json_schema, "--json-schema")),
        "edition": checkpoint.edition,
        "stop": tuple(sorted(set(text.stop))),
        "end_tokens": tuple(sorted(end_tokens)),
        "token_ids": text.token_ids or text.logprobs,
        "reasoning_tags": (text.reasoning_start, text.reasoning_end) if text.reasoning else (),
        "keep_columns": _kept_columns(text, schema),
    }
    recipe = Recipe(**values | decided | resolve_prompt(text, schema))
    if templated and recipe.edition > 1:
        recipe = _with_tools(recipe, checkpoint, schema)
    if recipe.prompt_column is not None:
        columns.check_column(schema.field(recipe.prompt_column), templated)
    for name in ("max_tokens_column", "temperature_column", "seed_column", "tools_column"):
        columns.require_columns(schema, filter(None, [getattr(text, name)]), flag_of(name))
    for warning in left_out(recipe, schema.names, text.prompt_column is not None):
        log.warning("%s", warning)
    return recipe


def _with_tools(recipe: Recipe, checkpoint: Checkpoint, schema: pa.Schema) -> Recipe:
    named = [name for name in schema.names if name.lower() == "tools" != recipe.prompt_column]
    if named and recipe.tools_column is None and recipe.prompt_column is not None:
        recipe = replace(recipe, chat_tools_column="tools" if "tools" in named else named[0])
    template = checkpoint.tokenizer.get_chat_template(tools=[])
    return replace(recipe, tool_use_template=None if template == recipe.chat_template else template)


def resolve_prompt(text: TextSettings, schema: pa.Schema) -> dict[str, Any]:
    """The recipe's `prompt_column`, `prompt_template` and `document_column`."""
    column, source = None, text.prompt_template
    if source is None:
        used = [column := columns.choose_column(schema, text.prompt_column)]
    else:
        source = read_text(Path(source)) if os.path.isfile(source) else source  # noqa: PTH113
        if not (used := PromptTemplate(source).columns):
            raise Refusal(
                "--prompt-template is neither a file's name nor a template that uses a column, "
                "as in 'Summarise: {{ text }}'."
            )
        added = columns.PIECE_COLUMNS if text.split_tokens else ()
        columns.require_columns(schema, (n for n in used if n not in added), "--prompt-template")
    cuts = text.truncate_documents or text.split_tokens
    document = columns.choose_document(schema, used, text.document_column) if cuts else None
    return {"prompt_column": column, "prompt_template": source, "document_column": document}


def _check_together(text: TextSettings, templated: bool) -> None:
    for group in EXCLUSIVE:
        if len(given := [flag_of(name) for name in group if getattr(text, name)]) > 1:
            raise Refusal(f"{' and '.join(given)} can't be used together.")
    for name in FOR_CHATS:
        if getattr(text, name) and not templated:
            raise Refusal(f"{flag_of(name)} needs a model's chat template, and none is in use.")
    if text.min_tokens > text.max_tokens:
        raise Refusal(f"--min-tokens is above --max-tokens, which is {text.max_tokens}.")


def _json_object(value: str, flag: str) -> dict[str, Any]:
    """`value` is the JSON itself, or the name of a file that holds it."""
    try:
        parsed = json.loads(value if value.lstrip().startswith("{") else read_text(Path(value)))
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{flag} is not valid JSON: {error}") from error
    if not isinstance(parsed, dict):
        raise Refusal(f"{flag} must be a JSON object.")
    return parsed


def _chat_template_kwargs(text: TextSettings) -> str | None:
    if text.chat_template_kwargs is None:
        return None
    values = _json_object(text.chat_template_kwargs, "--chat-template-kwargs")
    if reserved := RESERVED_KWARGS.intersection(values):
        raise Refusal(f"--chat-template-kwargs can't set {min(reserved)}.")
    return json.dumps(dict(sorted(values.items())))


def _kept_columns(text: TextSettings, schema: pa.Schema) -> tuple[str, ...] | None:
    if text.keep_columns is None:
        return None
    names = {name.strip() for name in text.keep_columns.split(",")} - {""}
    columns.require_columns(schema, names, "--keep-columns")
    return tuple(sorted(names.union(columns.PIECE_COLUMNS if text.split_tokens else ())))


def stop_rules(recipe: Recipe, checkpoint: Checkpoint) -> StopRules:
    decode = Detokenizer(checkpoint.tokenizer, recipe).decode
    tags = recipe.reasoning_tags if recipe.edition > 1 else ()
    return StopRules(
        recipe.end_tokens, recipe.stop, decode, recipe.min_tokens, recipe.stop_on_loop, tags
    )
