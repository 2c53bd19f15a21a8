"""A model's files, and all that can be read from them without loading weights."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from batchgen.errors import Refusal
from batchgen.model.support import check_config

WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
# Exports for other engines, and second copies of the weights.
UNWANTED = ["*/*", "consolidated*"]
TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


class Checkpoint:
    """A local folder, or one commit of a Hub repository in the local cache."""

    def __init__(self, name: str, revision: str | None = None, flag: str = "--model") -> None:
        self.name = name
        self.commit: str | None = None
        self.folder = Path(name)
        try:
            if not self.folder.is_dir():
                self.folder = Path(
                    snapshot_download(
                        name, revision=revision, allow_patterns=WANTED, ignore_patterns=UNWANTED
                    )
                )
                self.commit = self.folder.name
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise Refusal(
                f"Can't open {flag} {name}, as a folder or on the Hugging Face Hub: {error}"
            ) from error
        check_config(self.config)

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        # Given no files, transformers builds an empty tokenizer rather than fail.
        if not self.tokenizer_files:
            raise Refusal(f"{self.name} has no tokenizer files. Save its tokenizer there too.")
        try:
            return AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise Refusal(f"Can't load the tokenizer of {self.name}: {error}") from error

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """Only what the file says. transformers' class would add defaults of its own."""
        path = self.folder / "generation_config.json"
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise Refusal(f"{path} is not valid JSON: {error}") from error

    @property
    def vocab(self) -> int:
        """The number of ids that both the tokenizer and the embedding table have."""
        return min(len(self.tokenizer), self.config.get_text_config().vocab_size)

    @property
    def end_tokens(self) -> set[int]:
        listed = self.generation_config.get("eos_token_id")
        if listed is None:
            listed = getattr(self.config.get_text_config(), "eos_token_id", None)
        tokens = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        return {token for token in tokens if token is not None}

    @property
    def weight_files(self) -> list[Path]:
        """The files that decide the logits."""
        weights = [p for p in self.folder.glob("*.safetensors") if "consolidated" not in p.name]
        weights = weights or list(self.folder.glob("pytorch_model*.bin"))
        return [self.folder / "config.json", *sorted(weights)]

    @property
    def tokenizer_files(self) -> list[Path]:
        return [self.folder / name for name in TOKENIZER_FILES if (self.folder / name).exists()]


def open_draft_model(name: str, target: Checkpoint) -> Checkpoint:
    draft = Checkpoint(name, flag="--draft-model")
    ours, theirs = target.tokenizer.get_vocab(), draft.tokenizer.get_vocab()
    # Models of one family often differ in their added tokens, which only costs a few drafts.
    added = target.tokenizer.get_added_vocab().keys() | draft.tokenizer.get_added_vocab().keys()
    if differing := {token for token, _ in ours.items() ^ theirs.items()} - added:
        raise Refusal(
            f"--draft-model {name} has another tokenizer than {target.name}: {len(differing):,} "
            "tokens differ. Choose a smaller model of the same family, or --speculate ngram."
        )
    return draft
