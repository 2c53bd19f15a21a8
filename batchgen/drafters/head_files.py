"""The files of a head that comes in a repository of its own."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.distributed.group import CPU
from batchgen.drafters.base import FLAG
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader import sequential
from batchgen.model.loader.files import find_weight_files, is_pickled, open_tensors
from batchgen.model.loader.tensors import RandomTensors, Tensors
from batchgen.model.paged import PagedModel
from batchgen.model.repository import Repository


class HeadFiles:
    """`kind` names the head in messages, as in "an EAGLE-3 head"."""

    def __init__(self, name: str, kind: str, target: Checkpoint) -> None:
        self.name, self._kind, self._target_name = name, kind, target.name
        self._files: list[Path] = []

    def fetch(self, config: dict[str, Any]) -> None:
        explicit = config.get("transformers_weights")
        self._files = find_weight_files(Repository(self.name, None, FLAG), explicit)
        if not self._files:
            raise self.unusable("it has no weights")

    def read(self, device: torch.device = CPU) -> dict[str, Tensor]:
        """Those in safetensors files come on `device`."""
        return {name: w for path in self._files for name, w in _read_file(path, device).items()}

    def open(self, skeleton: PreTrainedModel, target: PagedModel) -> Tensors:
        """Its tensors, or random ones for `skeleton` if none were fetched."""
        if not self._files:
            return RandomTensors(
                set(dict(skeleton.named_parameters())), target.dtype, target.device
            )
        return HeldTensors(self, self.read(target.device))

    def check_sizes(self, target: Checkpoint, width: int, vocab: int) -> None:
        text = target.config.get_text_config()
        for what, ours, theirs in (
            ("hidden size", width, text.hidden_size),
            ("vocabulary", vocab, text.vocab_size),
        ):
            if ours != theirs:
                raise self.misfit(f"it expects a {what} of {ours}, and the model's is {theirs}")

    def check_aux_layers(self, target: Checkpoint, aux_layers: tuple[int, ...]) -> None:
        layers = target.config.get_text_config().num_hidden_layers
        if not all(0 <= aux_layer <= layers for aux_layer in aux_layers):
            raise self.misfit(f"it reads layers {list(aux_layers)}, and the model has {layers}")

    def check_architecture(self, target: Checkpoint, config: dict[str, Any]) -> None:
        """The `speculators` format names the target's class. Before 0.4 it always named Llama's."""
        verifier = (config.get("speculators_config") or {}).get("verifier") or {}
        made_for, found = verifier.get("architectures"), target.config.architectures
        old = str(config.get("speculators_version")).startswith(("0.1.", "0.2.", "0.3."))
        if not (made_for and found) or (old and made_for == ["LlamaForCausalLM"]):
            return
        # A multimodal class has the same text model as its family's class for text.
        ours, theirs = ({name.partition("For")[0] for name in names} for names in (made_for, found))
        if not ours & theirs:
            raise self.misfit(f"it is for {made_for[0]}, and the model is a {found[0]}")

    def unusable(self, reason: str) -> Refusal:
        return Refusal(f"{FLAG} {self.name} is not {self._kind} that batchgen can run: {reason}.")

    def misfit(self, reason: str) -> Refusal:
        return Refusal(
            f"{FLAG} {self.name} was made for another model than {self._target_name}: {reason}. "
            "Choose a head that was trained for this model, or --speculate ngram."
        )


class HeldTensors:
    """A head's tensors in memory. It notes which have not been read."""

    def __init__(self, files: HeadFiles, tensors: dict[str, Tensor]) -> None:
        self._files, self._tensors, self.unread = files, tensors, set(tensors)

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self._tensors

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = self._tensors.get(key := self._key(name))
        if tensor is None or (shape and tensor.shape != shape):
            found = "absent" if tensor is None else list(tensor.shape)
            raise self._files.unusable(
                f"{key} is {found}, and by its config should be {list(shape)}"
            )
        self.unread.discard(key)
        return tensor

    def _key(self, name: str) -> str:
        """Some formats have the layers at the top."""
        return name if name in self._tensors else name.removeprefix("model.")


def rising_ids(
    files: HeadFiles,
    offsets: Tensor,  # [rows]: the table d2t, of each output row's token less the row's index
    listed: int,  # the vocabulary in the head's config
    vocab: int,  # the target's real tokens
) -> tuple[Tensor, Tensor]:
    """Sort a head's vocabulary. Return its distinct ids below `vocab`, and the rows' order.

    Unusable rows go to the end, so that the matmul keeps its width, which is usually aligned.
    """
    ids, order = (torch.arange(len(offsets)) + offsets.cpu().long()).sort(stable=True)
    if not 0 <= ids[0] <= ids[-1] < listed:
        raise files.unusable("its d2t table points outside the vocabulary")
    usable = (ids < vocab) & (ids.diff(append=ids[-1:] + 1) > 0)
    if not usable.any():
        raise files.unusable("its d2t table has none of the tokenizer's tokens")
    return ids[usable], torch.cat([order[usable], order[~usable]])


def _read_file(path: Path, device: torch.device) -> dict[str, Tensor]:
    if is_pickled(path) or not sequential.reads_sequentially(device):
        return dict(open_tensors(path))
    tensors = sequential.SequentialReader(device).read(sequential.list_entries(path))
    return {entry.name: tensor for entry, tensor in tensors}
