"""A model's files, and all that can be read from them without loading weights."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from batchgen.errors import Refusal
from batchgen.model.adapter import ADAPTER_CONFIG, Adapter
from batchgen.model.loader.files import ENTRY_FILES, find_weight_files, list_tensors
from batchgen.model.loader.formats import drop_quantization, gather_quantization, stored_format
from batchgen.model.loader.lora import check_adapter, resize_vocabulary
from batchgen.model.loader.skeleton import ModelNames
from batchgen.model.repository import (
    UNWANTED,
    UNWANTED_SMALL_FILES,
    Repository,
    opening,
    read_object,
)
from batchgen.model.support import check_config, check_rope_scaling, read_config
from batchgen.model.tokenizer import (
    NAMED_TEMPLATES,
    load_tokenizer,
    read_templates,
    tokenizer_files,
)
from batchgen.settings import EDITION

log = logging.getLogger(__name__)


class Checkpoint:
    """A local folder, or one commit of a Hub repository. A `dummy` one has random weights.

    `base` has the config and the weights. It is another folder only for an adapter.
    """

    def __init__(
        self,
        name: str,
        revision: str | None = None,
        flag: str = "--model",
        dummy: bool = False,
        weights: bool = True,
        edition: int = EDITION,
        base_revision: str | None = None,
    ) -> None:
        """With `weights=False`, the weights are not downloaded until `fetch_weights` is called.

        `base_revision` takes the place of the revision that an adapter gives for its base.
        """
        self.name, self.dummy, self.edition = name, dummy, edition
        own = Repository(name, revision, flag, UNWANTED_SMALL_FILES if edition > 1 else UNWANTED)
        self.folder, self.commit = own.folder, own.commit
        has_adapter = edition > 1 and (own.folder / ADAPTER_CONFIG).exists()
        self.adapter = Adapter(own) if has_adapter else None
        self.base = own if self.adapter is None else _open_base(own, self.adapter, base_revision)
        with opening(self.base.name, self.base.flag):
            self.config: PreTrainedConfig = read_config(self.base.folder)
            gather_quantization(self.config, self.base.folder)
        if self.adapter and (method := stored_format(self.config)) not in (None, "fp8", "mxfp4"):
            raise Refusal(
                f"The base of {name}, {self.base.name}, is quantised by {method}. Name the "
                f"unquantised model as base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        check_config(self.config)
        if edition > 1:
            check_rope_scaling(self.config, self.base.folder / "config.json")
        # Rounding merged weights back to the FP8 values that they came from would undo the merge.
        self.dequantized = self.adapter is not None and stored_format(self.config) == "fp8"
        if self.dequantized:
            drop_quantization(self.config)
        if self.adapter is not None:
            resize_vocabulary(self.config, self.adapter)
        if weights:
            self.fetch_weights()

    def __getstate__(self) -> dict[str, Any]:
        """What the other ranks are sent, so that they need not resolve anything again."""
        return {key: v for key, v in vars(self).items() if key not in ("names", "tokenizer")}

    def fetch_weights(self) -> list[Path]:
        """Download the weights. Return the files that identify the model, with config.json."""
        return [self.base.folder / "config.json", *([] if self.dummy else self._fetched)]

    @cached_property
    def _fetched(self) -> list[Path]:
        if self.edition == 1:
            pickles = sorted(self.folder.glob("pytorch_model*.bin"))
            return self.base.fetch_all_safetensors() or pickles
        if self.adapter is None or not self.weight_files:
            return self.weight_files
        # This needs only the files' headers, so `submit` can refuse the adapter before the queue.
        check_adapter(self.adapter, self.names, self.names.locate(list_tensors(self.weight_files)))
        return [*self.weight_files, self.adapter.file]

    @cached_property
    def names(self) -> ModelNames:
        return ModelNames(self.config)

    @cached_property
    def weight_files(self) -> list[Path]:
        explicit = getattr(self.config, "transformers_weights", None)
        return find_weight_files(self.base, explicit and str(explicit))

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        if not self.tokenizer_files:
            raise Refusal(f"{self.name} has no tokenizer files. Save its tokenizer there too.")
        if [path.name for path in self.tokenizer_files] == ["tekken.json"]:
            raise Refusal(
                f"{self.name} has only tekken.json, in which transformers finds no start token or "
                "chat template. Add a tokenizer.json and a tokenizer_config.json for this model."
            )
        folder = self.tokenizer_files[0].parent
        name = self.name if folder == self.folder else self.base.name
        tokenizer = load_tokenizer(folder, name, self.config)
        if self.edition > 1:
            templates = read_templates(self.folder) or read_templates(self.base.folder)
            tokenizer.chat_template = templates or tokenizer.chat_template
        return tokenizer

    @property
    def tokenizer_files(self) -> list[Path]:
        """An adapter's own, or else its base's."""
        own, base = (tokenizer_files(f, self.edition) for f in (self.folder, self.base.folder))
        return own or base

    @property
    def template_files(self) -> list[Path]:
        """The files of named chat templates, which a job's recipe does not hold."""
        folder = self.folder if read_templates(self.folder) else self.base.folder
        return sorted(folder.glob(NAMED_TEMPLATES)) if self.edition > 1 else []

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        """The raw generation_config.json, without the defaults that transformers would add.

        Without that file, transformers takes the same keys from config.json.
        """
        for folder in (self.folder, self.base.folder):
            if (path := folder / "generation_config.json").exists():
                return read_object(path)
        if self.edition == 1:
            return {}
        stated, known = read_object(self.base.folder / "config.json"), vars(GenerationConfig())
        pairs = (*(stated.get("text_config") or {}).items(), *stated.items())
        return {key: value for key, value in pairs if key in known and value is not None}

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
        listed = listed if isinstance(listed, list) else [listed]
        if not all(token is None or isinstance(token, int) for token in listed):
            raise Refusal(f"The eos_token_id of {self.name} must hold token ids, not {listed}.")
        return {token for token in (*listed, self.tokenizer.eos_token_id) if token is not None}


def _open_base(own: Repository, adapter: Adapter, revision: str | None) -> Repository:
    """As in transformers, a local folder's own weights come before the base that it names.

    A Hub repository's own weights often have the adapter merged already, so they come last.
    Trainers also leave a config.json without weights beside an adapter.
    """
    name = adapter.options["base_model_name_or_path"]
    on_hub = bool(name) and not name.startswith(("/", "."))
    if (own.folder / "config.json").exists() and not (own.commit and on_hub):
        explicit = read_object(own.folder / "config.json").get("transformers_weights")
        if explicit or any(map(own.has, ENTRY_FILES)):
            log.warning(
                "Merging the adapter in %s into the weights beside it. If they include it "
                "already, remove its %s",
                *(own.name, ADAPTER_CONFIG),
            )
            return own
    if not name:
        raise adapter.unusable(f"its {ADAPTER_CONFIG} has no base_model_name_or_path")
    flag = f"the base_model_name_or_path of {own.name},"
    base = Repository(name, revision or adapter.options["revision"], flag)
    if (base.folder / ADAPTER_CONFIG).exists():
        raise adapter.unusable(f"its base {name} holds an adapter too")
    return base
