"""The keys of a model's generation_config.json: each is honoured, harmless, or warned of."""

import json
import logging
from typing import Any, TypeVar

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.settings import Penalties, Sampling, TextSettings

log = logging.getLogger(__name__)

Settings = TypeVar("Settings", Sampling, Penalties)

SUPPRESSING = ("suppress_tokens", "begin_suppress_tokens")
HONOURED = {*vars(Sampling()), *vars(Penalties()), *SUPPRESSING, "eos_token_id"}
# They decide only transformers' speed or what else it returns, or need beams to have any effect.
HARMLESS = {
    *("bos_token_id", "decoder_start_token_id", "pad_token_id", "transformers_version"),
    *("cache_config", "cache_implementation", "max_cache_len", "use_cache", "low_memory"),
    *("compile_config", "continuous_batching_config", "disable_compile", "prefill_chunk_size"),
    *("is_assistant", "max_matching_ngram_size", "prompt_lookup_num_tokens", "speculation_type"),
    *("target_lookbehind", "use_mtp", "attn_implementation", "trust_remote_code"),
    *("diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"),
    *("remove_invalid_values", "renormalize_logits", "return_dict_in_generate"),
}
HARMLESS_PREFIXES = ("_", "assistant_", "num_assistant_", "output_")
# These are off at 1. Others are off when empty or 0, unless that is a token's id.
OFF_AT_ONE = {"encoder_repetition_penalty", "guidance_scale", "num_beams", "typical_p"}


def with_defaults(kind: type[Settings], text: TextSettings, checkpoint: Checkpoint) -> Settings:
    """Each value from its flag, else from generation_config.json, else off."""
    values = {}
    for name, off in vars(kind()).items():
        value = getattr(text, name)
        if value is None and (value := checkpoint.generation_config.get(name)) is not None:
            _check_value(name, value, checkpoint)
        values[name] = off if value is None else type(off)(value)
    return kind(**values)


def _check_value(name: str, value: Any, checkpoint: Checkpoint) -> None:
    whole = isinstance(value, float) and value.is_integer()
    try:
        if checkpoint.edition > 1:
            TextSettings.select({name: int(value) if whole else value})
    except Refusal as error:
        raise Refusal(
            f"The generation config of {checkpoint.name} sets {name} to {json.dumps(value)}. "
            f"Correct it, or give the flag. {error}"
        ) from error


def suppressed_tokens(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    """The recipe's `suppress_tokens` and `begin_suppress_tokens`."""
    found, vocab = {}, checkpoint.vocab
    for name in SUPPRESSING if checkpoint.edition > 1 else ():
        listed = checkpoint.generation_config.get(name) or []
        if not isinstance(listed, list) or not all(type(token) is int for token in listed):
            raise Refusal(f"The {name} of {checkpoint.name} must be a list of token ids.")
        # As in transformers, an id outside the vocabulary suppresses nothing.
        found[name] = tuple(sorted({token for token in listed if 0 <= token < vocab}))
    if len(set().union(*found.values())) == vocab:
        raise Refusal(f"The generation config of {checkpoint.name} suppresses every token.")
    return found


def warn_of_unused_keys(text: TextSettings, checkpoint: Checkpoint, context: int) -> None:
    honoured = HONOURED if checkpoint.edition > 1 else HONOURED.difference(SUPPRESSING)
    unused = [
        f"{key}={json.dumps(value)[:60]}"
        for key, value in checkpoint.generation_config.items()
        if key not in honoured and value is not None and _matters(key, value, text, context)
    ]
    if unused:
        log.warning(
            "The generation config of %s sets %s, which batchgen does not use. Its own flags "
            "are --temperature, --max-tokens, --min-tokens, --stop and --n",
            *(checkpoint.name, ", ".join(unused)),
        )


def _matters(key: str, value: Any, text: TextSettings, context: int) -> bool:
    """Whether transformers would write other text for this key, and no flag takes its place."""
    if key in HARMLESS or key.startswith(HARMLESS_PREFIXES):
        return False
    match key, value:
        case "do_sample", _:
            return not value and text.temperature is None
        case "max_new_tokens", int():
            chosen = text.max_tokens != TextSettings().max_tokens
            return value < text.max_tokens or (value > text.max_tokens and not chosen)
        case "max_length", int():
            return value < context
        case "min_new_tokens", int():
            return value > text.min_tokens
        case "stop_strings", str() | list():
            return any(s not in text.stop for s in ([value] if isinstance(value, str) else value))
        case "num_return_sequences", _:
            return value not in (1, text.n)
    return value != 1 if key in OFF_AT_ONE else bool(value) or key.endswith("_token_id")
