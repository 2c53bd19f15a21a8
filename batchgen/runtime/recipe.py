"""Resolves the text settings against a model and an input."""

import json
import logging
import os
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from batchgen.device.grammar import Grammar
from batchgen.device.sampler import SamplingRules
from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.inputs import columns
from batchgen.inputs.shards import fingerprint_all
from batchgen.inputs.text_files import read_text
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.formats import stored_format
from batchgen.model.support import context_limit
from batchgen.prompts.builder import PromptTemplate
from batchgen.settings import Penalties, PinnedSettings, Recipe, Sampling, TextSettings
from batchgen.settings.declaration import flag_of
from batchgen.store.manifest import ModelIdentity

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", Sampling, Penalties)

WHOLE_FILE = 2**62
GRAMMARS = ("json_schema", "regex", "choice")
# Of the settings in a group, at most one may be given.
EXCLUSIVE = (
    ("prompt_column", "prompt_template"),
    ("continue_final_message", "drop_final_message"),
    *((*GRAMMARS, other) for other in ("stop", "ignore_eos", "min_tokens")),
)
FOR_CHATS = ("system_prompt", "chat_template_kwargs", "continue_final_message")
# Arguments of `apply_chat_template` itself, which never reach the template.
RESERVED_KWARGS = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversation"),
    *("max_length", "messages", "padding", "return_dict", "return_tensors", "tokenize"),
    "truncation",
}


def resolve_recipe(text: TextSettings, checkpoint: Checkpoint, schema: pa.Schema) -> Recipe:
    tokenizer = checkpoint.tokenizer
    templated = bool(tokenizer.chat_template) and not text.no_chat_template
    _check_together(text, templated)
    limit, reason = context_limit(checkpoint.config)
    if (text.max_model_len or 0) > limit:
        raise Refusal(f"--max-model-len can be at most {limit} for {checkpoint.name}: {reason}.")
    context = text.max_model_len or limit
    if text.truncate_documents and text.max_tokens >= context:
        raise Refusal(f"--truncate-documents needs --max-tokens below the context of {context}.")

    end_tokens = set() if text.ignore_eos else checkpoint.end_tokens
    # Special tokens are left out of the text, so one that is a stop string is matched by its id.
    added = tokenizer.added_tokens_decoder.items()
    end_tokens |= {i for i, token in added if token.special and token.content in text.stop}

    values = {f.name: getattr(text, f.name) for f in fields(PinnedSettings)}
    values |= {
        "chat_template": tokenizer.get_chat_template() if templated else None,
        "chat_template_kwargs": _chat_template_kwargs(text),
        "json_schema": text.json_schema
        and json.dumps(_json_object(text.json_schema, "--json-schema")),
        "max_model_len": context,
        "quantization": "fp8" if stored_format(checkpoint.config) == "fp8" else text.quantization,
        "stop": tuple(sorted(set(text.stop))),
        "end_tokens": tuple(sorted(end_tokens)),
        "token_ids": text.token_ids or text.logprobs,
        "reasoning_tags": (text.reasoning_start, text.reasoning_end) if text.reasoning else (),
        "keep_columns": _kept_columns(text, schema),
    }
    values |= vars(resolve_sampling(text, checkpoint))
    values |= vars(_with_defaults(Penalties, text, checkpoint))
    recipe = Recipe(**values | resolve_prompt(text, schema))
    if recipe.prompt_column is not None:
        columns.check_column(schema.field(recipe.prompt_column), templated)
    for name in ("max_tokens_column", "temperature_column", "seed_column"):
        columns.require_columns(schema, filter(None, [getattr(text, name)]), flag_of(name))
    return recipe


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


def resolve_sampling(text: TextSettings, checkpoint: Checkpoint) -> Sampling:
    sampling = _with_defaults(Sampling, text, checkpoint)
    if text.n > 1 and sampling.temperature == 0 and text.temperature_column is None:
        log.warning("At temperature 0 the %d samples of a row are all the same", text.n)
    return replace(sampling, top_k=min(max(sampling.top_k, 0), checkpoint.vocab))


def _with_defaults(kind: type[Settings], text: TextSettings, checkpoint: Checkpoint) -> Settings:
    """Each value from its flag, else from generation_config.json, else off."""
    defaults, values = checkpoint.generation_config, {}
    for name, off in vars(kind()).items():
        value = next(v for v in (getattr(text, name), defaults.get(name), off) if v is not None)
        values[name] = type(off)(value)
    return kind(**values)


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


def identify(checkpoint: Checkpoint) -> ModelIdentity:
    return ModelIdentity(
        name=checkpoint.name,
        commit=checkpoint.commit,
        weights=fingerprint_all(checkpoint.weight_files),
        tokenizer=identify_tokenizer(checkpoint),
    )


def identify_tokenizer(checkpoint: Checkpoint) -> str:
    return fingerprint_all(checkpoint.tokenizer_files, WHOLE_FILE)


def stop_rules(recipe: Recipe, checkpoint: Checkpoint) -> StopRules:
    tokenizer = checkpoint.tokenizer
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
    hidden = {i for i, word in special.items() if word not in " ".join(recipe.reasoning_tags)}

    def with_tags(tokens: list[int]) -> str:
        return decode([token for token in tokens if token not in hidden])

    text = partial(decode, skip_special_tokens=True) if hidden == special.keys() else with_tags
    return StopRules(recipe.end_tokens, recipe.stop, text, recipe.min_tokens, recipe.stop_on_loop)


def sampling_rules(recipe: Recipe, checkpoint: Checkpoint) -> SamplingRules:
    grammar = Grammar(recipe, checkpoint) if recipe.constrained else None
    return SamplingRules(
        recipe.end_tokens, recipe.min_tokens, recipe.penalties, grammar, recipe.logprobs
    )
