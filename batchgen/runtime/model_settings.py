"""What a checkpoint decides of a job: its identity, its context and its sampling defaults."""

import logging
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from batchgen.device.grammar import Grammar
from batchgen.device.sampler import SamplingRules
from batchgen.errors import Refusal
from batchgen.inputs.shards import fingerprint_all
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.edition_one import weights_are_unknown
from batchgen.model.loader.formats import stored_format
from batchgen.model.loader.load import check_quantization
from batchgen.model.support import context_limit
from batchgen.runtime.generation_config import suppressed_tokens, warn_of_unused_keys, with_defaults
from batchgen.settings import Penalties, Recipe, Sampling, TextSettings
from batchgen.store.manifest import ModelIdentity

log = logging.getLogger(__name__)

WHOLE_FILE = 2**62


def model_settings(text: TextSettings, checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe's values that the model has a say in."""
    limit, reason = context_limit(checkpoint.config, yarn=checkpoint.edition > 1)
    if (text.max_model_len or 0) > limit:
        raise Refusal(f"--max-model-len can be at most {limit} for {checkpoint.name}: {reason}.")
    check_quantization(checkpoint, text.fp8_weights)
    warn_of_unused_keys(text, checkpoint, context := text.max_model_len or limit)
    return {
        "max_model_len": context,
        "quantization": "fp8" if stored_format(checkpoint.config) == "fp8" else text.quantization,
        **vars(resolve_sampling(text, checkpoint)),
        **vars(with_defaults(Penalties, text, checkpoint)),
        **suppressed_tokens(checkpoint),
    }


def resolve_sampling(text: TextSettings, checkpoint: Checkpoint) -> Sampling:
    sampling = with_defaults(Sampling, text, checkpoint)
    if text.n > 1 and sampling.temperature == 0 and text.temperature_column is None:
        log.warning("At temperature 0 the %d samples of a row are all the same", text.n)
    return replace(sampling, top_k=min(max(sampling.top_k, 0), checkpoint.vocab))


def identify(checkpoint: Checkpoint) -> ModelIdentity:
    weights, adapter, base = fingerprint_all(checkpoint.fetch_weights()), checkpoint.adapter, None
    if adapter is not None:
        weights = blake2b((weights + adapter.identity).encode(), digest_size=16).hexdigest()
        base = checkpoint.base if checkpoint.base.folder != checkpoint.folder else None
    return ModelIdentity(
        name=checkpoint.name,
        commit=checkpoint.commit,
        weights=weights,
        tokenizer=identify_tokenizer(checkpoint),
        base=base.name if base else None,
        base_commit=base.commit if base else None,
    )


def identify_tokenizer(checkpoint: Checkpoint) -> str:
    return fingerprint_all([*checkpoint.tokenizer_files, *checkpoint.template_files], WHOLE_FILE)


def can_continue_samples(recipe: Recipe, checkpoint: Checkpoint) -> bool:
    """False if a job's half-written samples may have come from other weights than it loads now."""
    if unknown := weights_are_unknown(checkpoint, recipe.fp8_weights):
        log.warning(
            "%s holds two sets of weights, and the release that began this job did not record "
            "which it took. Unfinished samples start again, and finished ones may be from either "
            "set. To be sure of them, choose a new --output",
            checkpoint.name,
        )
    return not unknown


def sampling_rules(recipe: Recipe, checkpoint: Checkpoint) -> SamplingRules:
    if recipe.top_logprobs > checkpoint.vocab:
        raise Refusal(f"--top-logprobs can be at most {checkpoint.vocab}, the model's vocabulary.")
    grammars = recipe.constrained or recipe.json_schema_column is not None or recipe.rollout
    return SamplingRules(
        end_tokens=recipe.end_tokens,
        min_tokens=recipe.min_tokens,
        penalties=recipe.penalties,
        grammar=Grammar(recipe, checkpoint) if grammars else None,
        logprobs=recipe.logprobs,
        top_logprobs=recipe.top_logprobs,
        prompt_logprobs=recipe.prompt_logprobs,
        suppress_tokens=recipe.suppress_tokens,
        begin_suppress_tokens=recipe.begin_suppress_tokens,
        dialogues=recipe.rollout is not None,
    )
