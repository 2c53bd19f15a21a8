"""Resolves the text settings against a model and an input."""

import json
import logging
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from jinja2 import TemplateSyntaxError

from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.inputs import columns
from batchgen.inputs.text_files import read_text
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.advice import left_out
from batchgen.prompts.builder import PromptBuilder
from batchgen.prompts.detokenizer import Detokenizer
from batchgen.runtime.model_settings import model_settings
from batchgen.runtime.output_settings import resolve_outputs
from batchgen.runtime.prompt_settings import (
    JINJA,
    check_exclusive,
    most_rows,
    read_template,
    resolve_prompt,
)
from batchgen.runtime.rollout_settings import with_rollout
from batchgen.settings import PinnedSettings, Recipe, TextSettings
from batchgen.settings.declaration import flag_of

log = logging.getLogger(__name__)

MOST_SAMPLES = 10**6  # of one row
GRAMMARS = ("json_schema", "regex", "choice")
# Of the settings in a group, at most one may be given.
EXCLUSIVE = (
    ("chat_template", "no_chat_template"),
    ("continue_final_message", "drop_final_message"),
    *((*GRAMMARS, other) for other in ("stop", "ignore_eos", "min_tokens")),
    *(("json_schema_column", other) for other in ("stop", "ignore_eos", "min_tokens")),
)
FOR_CHATS = (
    *("system_prompt", "system_template"),
    *("chat_template_kwargs", "continue_final_message", "tools_column"),
)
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
    chat_template = _chat_template(text, tokenizer)
    _check_together(text, chat_template is not None)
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
        "chat_template": chat_template,
        "chat_template_kwargs": _chat_template_kwargs(text),
        "json_schema": text.json_schema
        and json.dumps(_json_object(text.json_schema, "--json-schema")),
        "edition": checkpoint.edition,
        "stop": tuple(sorted(set(text.stop))),
        "end_tokens": tuple(sorted(end_tokens)),
        "reasoning_tags": (text.reasoning_start, text.reasoning_end) if text.reasoning else (),
        "max_examples": most_rows(text),
    }
    recipe = Recipe(**values | decided | resolve_prompt(text, schema))
    if chat_template and recipe.edition > 1:
        recipe = _with_tools(recipe, text, tokenizer, schema)
    _check_prompts(recipe, schema)
    recipe = with_rollout(recipe, text, schema)
    for warning in left_out(recipe, schema.names, text.prompt_column is not None):
        log.warning("%s", warning)
    return resolve_outputs(recipe, schema)


def _chat_template(text: TextSettings, tokenizer: Any) -> str | None:
    if (source := read_template(text, "chat_template")) is None:
        templated = tokenizer.chat_template and not text.no_chat_template
        return tokenizer.get_chat_template() if templated else None
    if not (JINJA.search(source) and "messages" in source):
        raise Refusal("--chat-template is neither a file's name nor Jinja that reads `messages`.")
    try:
        chat = [{"role": "user", "content": "a"}]
        tokenizer.apply_chat_template(chat, chat_template=source, tokenize=False)
    except TemplateSyntaxError as error:
        raise Refusal(f"--chat-template, line {error.lineno}: {error.message}") from error
    except Exception as error:  # It may want other chats than this one.
        log.warning("--chat-template rejects a chat of one user turn: %s", error)
    return source


def _with_tools(recipe: Recipe, text: TextSettings, tokenizer: Any, schema: pa.Schema) -> Recipe:
    prompt = recipe.prompt_column
    if prompt is not None and recipe.tools_column is None:
        named = [name for name in schema.names if name.lower() == "tools" != prompt]
        if named:
            recipe = replace(recipe, chat_tools_column="tools" if "tools" in named else named[0])
        if prompt in recipe.derived_columns:
            with suppress(Refusal):  # No row has tools beside its prompt.
                beside = f"{prompt.rpartition('.')[0]}.tools"
                columns.field_at(schema, beside, "--tools-column")
                derived = sorted({*recipe.derived_columns, beside} - {*schema.names})
                recipe = replace(recipe, chat_tools_column=beside, derived_columns=tuple(derived))
    template = None if text.chat_template else tokenizer.get_chat_template(tools=[])
    return replace(recipe, tool_use_template=None if template == recipe.chat_template else template)


def _check_prompts(recipe: Recipe, schema: pa.Schema) -> None:
    """Refuse chats if there is no chat template, and a column that holds no prompts."""
    templated, column = recipe.chat_template is not None, recipe.prompt_column
    if column is not None and (field := columns.field_at(schema, column, "--prompt-column")):
        columns.check_column(field, templated)
    if not templated and PromptBuilder(recipe).builds_chats:
        raise Refusal(
            "Message blocks need a chat template, and none is in use. Give --chat-template."
        )


def _check_together(text: TextSettings, templated: bool) -> None:
    check_exclusive(text, *EXCLUSIVE)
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


def stop_rules(recipe: Recipe, checkpoint: Checkpoint) -> StopRules:
    decode = Detokenizer(checkpoint.tokenizer, recipe).decode
    tags = recipe.reasoning_tags if recipe.edition > 1 else ()
    return StopRules(
        recipe.end_tokens, recipe.stop, decode, recipe.min_tokens, recipe.stop_on_loop, tags
    )
