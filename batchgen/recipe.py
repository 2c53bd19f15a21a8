"""Resolves the text settings against a model and an input."""

import logging
from functools import partial

import pyarrow as pa

from batchgen.config import Recipe, Sampling, TextSettings
from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.job.fingerprint import fingerprint_all
from batchgen.job.manifest import ModelIdentity
from batchgen.job.prompts import check_column, choose_column
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit

log = logging.getLogger(__name__)

WHOLE_FILE = 2**62


def resolve_recipe(text: TextSettings, checkpoint: Checkpoint, schema: pa.Schema) -> Recipe:
    tokenizer = checkpoint.tokenizer
    templated = tokenizer.chat_template and not text.no_chat_template
    column = choose_column(schema, text.prompt_column)
    check_column(schema.field(column), has_template=bool(templated))

    limit, reason = context_limit(checkpoint.config)
    if (text.max_model_len or 0) > limit:
        raise Refusal(f"--max-model-len can be at most {limit} for {checkpoint.name}: {reason}.")

    end_tokens = set() if text.ignore_eos else checkpoint.end_tokens
    # Special tokens are left out of the text, so one that is a stop string is matched by its id.
    added = tokenizer.added_tokens_decoder.items()
    end_tokens |= {i for i, token in added if token.special and token.content in text.stop}

    return Recipe(
        prompt_column=column,
        chat_template=tokenizer.get_chat_template() if templated else None,
        max_tokens=text.max_tokens,
        max_model_len=text.max_model_len or limit,
        seed=text.seed,
        n=text.n,
        stop=tuple(sorted(set(text.stop))),
        ignore_eos=text.ignore_eos,
        end_tokens=tuple(sorted(end_tokens)),
        max_examples=text.max_examples,
        token_ids=text.token_ids,
        **vars(resolve_sampling(text, checkpoint)),
    )


def resolve_sampling(text: TextSettings, checkpoint: Checkpoint) -> Sampling:
    """Each value from its flag, else from generation_config.json, else off."""
    defaults, values = checkpoint.generation_config, {}
    for name, off in vars(Sampling()).items():
        value = next(v for v in (getattr(text, name), defaults.get(name), off) if v is not None)
        values[name] = type(off)(value)
    values["top_k"] = min(max(values["top_k"], 0), checkpoint.vocab)
    if defaults.get("repetition_penalty") not in (None, 1):
        log.warning("The model's default repetition_penalty is not applied")
    if text.n > 1 and values["temperature"] == 0:
        log.warning("At temperature 0 the %d samples of a row are all the same", text.n)
    return Sampling(**values)


def identify(checkpoint: Checkpoint) -> ModelIdentity:
    return ModelIdentity(
        name=checkpoint.name,
        commit=checkpoint.commit,
        weights=fingerprint_all(checkpoint.weight_files),
        tokenizer=fingerprint_all(checkpoint.tokenizer_files, WHOLE_FILE),
    )


def stop_rules(recipe: Recipe, checkpoint: Checkpoint) -> StopRules:
    decode = partial(
        checkpoint.tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    return StopRules(recipe.end_tokens, recipe.stop, decode)
