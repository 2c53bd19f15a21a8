"""A checkpoint's tokenizer and its chat templates."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from batchgen.errors import Refusal
from batchgen.model.repository import read_object

# The order is part of a job's fingerprint.
TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# Only an edition 2 job has these in its fingerprint.
LATER_FILES = ("sentencepiece.bpe.model", "spiece.model", "tekken.json", "vocab.txt")
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"


def tokenizer_files(folder: Path, edition: int) -> list[Path]:
    names = TOKENIZER_FILES + LATER_FILES * (edition > 1)
    return [folder / name for name in names if (folder / name).exists()]


def load_tokenizer(folder: Path, name: str, config: PreTrainedConfig) -> PreTrainedTokenizerBase:
    try:
        # mistral-common's tokenizer, which transformers would prefer, has no chat template.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, mistral_format=False
        )
    except Exception as error:  # tokenizers raises the base class
        raise Refusal(f"Can't load the tokenizer of {name}: {error}") from error
    # Given settings but no vocabulary, transformers builds an empty tokenizer rather than fail.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise Refusal(
            f"{name} has no vocabulary, such as tokenizer.json. Save its tokenizer there."
        )
    return tokenizer


def read_templates(folder: Path) -> str | dict[str, str] | None:
    """A folder's chat template, or its templates by name, as a tokenizer holds them.

    As in transformers, Jinja files come before tokenizer_config.json. chat_template.json, which
    transformers reads only for a processor, counts if those give no default.
    """
    files = {"default": folder / "chat_template.jinja"}
    files |= {path.stem: path for path in sorted(folder.glob(NAMED_TEMPLATES))}
    try:
        templates = {key: path.read_text("utf-8") for key, path in files.items() if path.is_file()}
    except UnicodeDecodeError as error:
        raise Refusal(f"A chat template in {folder} is not UTF-8: {error}") from error
    templates = templates or _listed(folder / "tokenizer_config.json")
    if "default" not in templates:
        templates = _listed(folder / "chat_template.json") | templates
    return templates["default"] if templates.keys() == {"default"} else templates or None


def _listed(path: Path) -> dict[str, str]:
    found: Any = read_object(path).get("chat_template") or {}
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {entry.get("name"): entry.get("template") for entry in found}
    templates = found if isinstance(found, dict) else {"default": found}
    if not all(isinstance(text, str) for pair in templates.items() for text in pair):
        raise Refusal(f"The chat_template in {path} is neither text nor a list of named templates.")
    return templates
