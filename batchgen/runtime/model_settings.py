"""What a checkpoint decides of a job: its identity, its context and its sampling defaults."""

import logging
from dataclasses import replace
from typing import Any, TypeVar

from batchgen.device.grammar import Grammar
from batchgen.device.sampler import SamplingRules
from batchgen.errors import Refusal
from batchgen.inputs.shards import fingerprint_all
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.formats import stored_format
from batchgen.model.support import context_limit
from batchgen.settings import Penalties, Recipe, Sampling, TextSettings
from batchgen.store.manifest import ModelIdentity

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", Sampling, Penalties)

WHOLE_FILE = 2**62


def model_settings(text: TextSettings, checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe's values that the model has a say in."""
    limit, reason = context_limit(checkpoint.config)
    if (text.max_model_len or 0) > limit:
        raise Refusal(f"--max-model-len can be at most {limit} for {checkpoint.name}: {reason}.")
    return {
        "max_model_len": text.max_model_len or limit,
        "quantization": "fp8" if stored_format(checkpoint.config) == "fp8" else text.quantization,
        **vars(resolve_sampling(text, checkpoint)),
        **vars(_with_defaults(Penalties, text, checkpoint)),
    }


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


def identify(checkpoint: Checkpoint) -> ModelIdentity:
    return ModelIdentity(
        name=checkpoint.name,
        commit=checkpoint.commit,
        weights=fingerprint_all(checkpoint.weight_files),
        tokenizer=identify_tokenizer(checkpoint),
    )


def identify_tokenizer(checkpoint: Checkpoint) -> str:
    return fingerprint_all(checkpoint.tokenizer_files, WHOLE_FILE)


def sampling_rules(recipe: Recipe, checkpoint: Checkpoint) -> SamplingRules:
    grammar = Grammar(recipe, checkpoint) if recipe.constrained else None
    return SamplingRules(
        recipe.end_tokens, recipe.min_tokens, recipe.penalties, grammar, recipe.logprobs
    )
