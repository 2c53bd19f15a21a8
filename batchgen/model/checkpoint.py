"""A model's files, and all that can be read from them without loading weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from batchgen.errors import Refusal
from batchgen.model.loader.formats import gather_quantization
from batchgen.model.support import check_config
from batchgen.settings import EDITION

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
# Never downloaded: exports for other engines, and second copies of the weights.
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


def fetch(name: str, revision: str | None, flag: str, patterns: list[str]) -> Path:
    """Return a local folder as it is, or download a Hub repository's matching files."""
    if Path(name).is_dir():
        return Path(name)
    with opening(name, flag):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=UNWANTED
            )
        )


@contextmanager
def opening(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Refusal(
            f"Can't open {flag} {name}, as a folder or on the Hugging Face Hub: {error}"
        ) from error


class Checkpoint:
    """A local folder, or one commit of a Hub repository. A `dummy` one has random weights."""

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        flag: str = "--model",
        dummy: bool = False,
        weights: bool = True,
        edition: int = EDITION,
    ) -> None:
        """With `weights=False`, the weights are not downloaded until `fetch_weights` is called."""
        self.name = name
        self.dummy = dummy
        self.edition = edition
        self.folder = fetch(name, revision, flag, SMALL_FILES)
        self.commit = None if Path(name).is_dir() else self.folder.name
        with opening(name, flag):
            self.config: PreTrainedConfig = AutoConfig.from_pretrained(
                self.folder, trust_remote_code=False
            )
            gather_quantization(self.config, self.folder)
        check_config(self.config)
        self._flag = flag
        if weights:
            self.fetch_weights()

    def fetch_weights(self) -> None:
        if not self.dummy:
            fetch(self.name, self.commit, self._flag, ["*.safetensors"])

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
        """The raw generation_config.json, without the defaults that transformers would add."""
        path = self.folder / "generation_config.json"
        try:
            return json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise Refusal(f"{path} is not valid JSON: {error}") from error

    @property
    def vocab(self) -> int:
        """The number of ids that both the tokenizer and the embedding table have."""
        rows: int = self.config.get_text_config().vocab_size
        return rows if self.dummy and not self.tokenizer_files else min(len(self.tokenizer), rows)

    @property
    def end_tokens(self) -> set[int]:
        listed = self.generation_config.get("eos_token_id")
        if listed is None:
            listed = getattr(self.config.get_text_config(), "eos_token_id", None)
        tokens = {*(listed if isinstance(listed, list) else [listed]), self.tokenizer.eos_token_id}
        return {token for token in tokens if token is not None}

    @property
    def safetensors_files(self) -> list[Path]:
        return sorted(p for p in self.folder.glob("*.safetensors") if "consolidated" not in p.name)

    @property
    def weight_files(self) -> list[Path]:
        """The files that decide the logits."""
        weights = self.safetensors_files or list(self.folder.glob("pytorch_model*.bin"))
        return [self.folder / "config.json", *([] if self.dummy else sorted(weights))]

    @property
    def tokenizer_files(self) -> list[Path]:
        return [self.folder / name for name in TOKENIZER_FILES if (self.folder / name).exists()]
