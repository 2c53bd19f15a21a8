"""The tensors that a checkpoint means, by the model's names, for every path that loads it."""

import zlib
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader import edition_one, sequential
from batchgen.model.loader.files import is_pickled, list_tensors, open_tensors
from batchgen.model.loader.formats import fp8_blocks, stored_format
from batchgen.model.loader.lora import ChangeFinder, Changes
from batchgen.model.loader.sequential import Preloaded, ReadAhead, SequentialReader, list_entries

# A file's pages count as this process's memory until it is closed.
MOST_MAPPED_BYTES = 2**27
# Weights are multiplied by either one, in spite of the `_inv` in the second name.
SCALE_ENDINGS = ("_scale", "_scale_inv")
SPREAD = 0.02


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool:
        """A tied output layer is absent, unless its weights may differ from the embedding's."""

    def read(self, name: str, *shape: int) -> Tensor:
        """Return the whole tensor, which must have `shape` if one is given."""


class MappedFiles:
    """Tensors on the CPU, whose pages are read when they are touched."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._mapped = 0

    def get(self, path: Path, name: str) -> Tensor:
        # An old pickle can't be mapped, and would be read whole at each opening.
        if path != self._path or (self._mapped > MOST_MAPPED_BYTES and not is_pickled(path)):
            self._file, self._path, self._mapped = open_tensors(path), path, 0
        tensor = self._file[name]
        self._mapped += tensor.nbytes
        return tensor


class StoredTensors:
    """A checkpoint's tensors, with any adapter merged into each as it is read.

    `read` gives one at a time, and the caller must copy the part that it keeps. `state_dict` gives
    all, for transformers to put into a model.
    """

    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, quantize: bool
    ) -> None:
        self._folder, self._dtype, self._device = checkpoint.base.folder, dtype, device
        self._is_plain = not stored_format(checkpoint.config)
        self._dequantized, names = checkpoint.dequantized, checkpoint.names
        if edition_one.reads_every_file(checkpoint, quantize):
            stored = edition_one.locate(checkpoint)
        else:
            stored = names.locate(list_tensors(checkpoint.weight_files))
        if not stored:
            raise Refusal(f"{checkpoint.base.name} has no weights, such as model.safetensors.")
        changes = Changes({}, {})
        if checkpoint.adapter is not None:
            changes = ChangeFinder(checkpoint.adapter, names, stored).find()
        # Either side of a tie stands in for the other, if that is not stored.
        tie = {names.embedding, names.head} if names.tied else set()
        either = {name: stored[other] for name in tie for other in tie if other in stored}
        self._locations = locations = either | stored | changes.replacements
        if len({locations.get(name) for name in tie}) == 1 and not tie & changes.updates.keys():
            locations.pop(names.head, None)
        self._updates = changes.updates
        self._keys = {name: location.key for name, location in stored.items()}
        self._mapped = MappedFiles()
        self._ahead: ReadAhead | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._locations

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise Refusal(f"{self._folder} lacks the weight {name}. Download or save it again.")
        path, key = self._locations[name]
        if self._in_order(path):
            if self._ahead is None:
                files = list(filter(self._in_order, self._names_by_file()))
                self._ahead = ReadAhead(files, self._device)
            tensor = self._ahead.get(path, key)
        else:
            tensor = self._mapped.get(path, key)
        if shape:
            self._check_shape(name, tensor, shape)
        return self._finish(name, tensor, self._dtype)

    def state_dict(self) -> dict[str, Tensor | Preloaded]:
        """Each tensor under the key that it is stored by, since transformers renames them itself.

        A GPU casts each as it arrives, so that it never holds two copies.
        """
        found: dict[str, Tensor | Preloaded] = {}
        on_gpu, dtype = sequential.reads_sequentially(self._device), self._dtype
        for path, names in self._names_by_file().items():
            if self._in_order(path):
                pairs = SequentialReader(self._device).read(list_entries(path))
                tensors = ((entry.name, tensor) for entry, tensor in pairs)
            else:
                tensors = ((key, tensor) for key, tensor in open_tensors(path).items())
            for key, stored in tensors:
                for name in names.get(key, ()):
                    tensor = self._finish(name, stored, dtype)
                    if on_gpu:
                        tensor = tensor.to(
                            self._device, dtype if tensor.is_floating_point() else None
                        )
                    found[self._keys.get(name, name)] = (
                        Preloaded(tensor, partial(self._read_again, name)) if on_gpu else tensor
                    )
        return found

    def _read_again(self, name: str, dtype: torch.dtype) -> Tensor:
        """transformers calls this from several threads, so each call has its own reader."""
        path, key = self._locations[name]
        if self._in_order(path):
            wanted = [entry for entry in list_entries(path) if entry.name == key]
            ((_, tensor),) = SequentialReader(self._device).read(wanted)
        else:
            tensor = open_tensors(path)[key]
        return self._finish(name, tensor, dtype).to(self._device, dtype)

    def _in_order(self, path: Path) -> bool:
        return sequential.reads_sequentially(self._device) and not is_pickled(path)

    def _names_by_file(self) -> dict[Path, dict[str, list[str]]]:
        files: dict[Path, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name, (path, key) in self._locations.items():
            files[path][key].append(name)
        return dict(sorted(files.items()))

    def _finish(self, name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if self._is_plain and tensor.is_floating_point() and tensor.element_size() == 1:
            tensor = self._widen(name, tensor)
            tensor = tensor if name in self._updates or tensor.itemsize == 1 else tensor.to(dtype)
        if (update := self._updates.get(name)) is None:
            return tensor
        self._check_shape(name, tensor, update.shape)
        if tensor.element_size() == 1:
            raise Refusal(f"An adapter can't be merged into {name}, which is in {tensor.dtype}.")
        return update.merge(lambda rows: tensor[rows].to(self._device), dtype, self._device)

    def _widen(self, name: str, tensor: Tensor) -> Tensor:
        """FP8 weights of a model that is to run unquantised."""
        scales = [self._locations[name + end] for end in SCALE_ENDINGS if name + end in self]
        if not self._dequantized:
            # Without scales it is a plain cast. With them, the config has lost its settings.
            return tensor if scales else tensor.float()
        if not scales:
            raise Refusal(f"{name} is in {tensor.dtype}, and has no scale.")
        wide, scale = tensor.to(self._device).float(), open_tensors(scales[0].path)[scales[0].key]
        # Stacked experts have a grid of scales each.
        for matrix, grid in zip(wide, scale, strict=True) if wide.dim() == 3 else [(wide, scale)]:
            blocks, height, width = fp8_blocks(name, grid, matrix.shape)
            rows, columns = (torch.arange(length, device=wide.device) for length in matrix.shape)
            matrix *= blocks.to(wide.device)[rows // height][:, columns // width]
        return wide

    def _check_shape(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            path, key = self._locations[name]
            raise Refusal(
                f"{key} in {path} is {list(tensor.shape)}, and by the model's config "
                f"should be {list(shape)}."
            )


class RandomTensors:
    """Dummy weights. Each is seeded by its name, so all ranks shard the same tensor."""

    def __init__(self, names: set[str], dtype: torch.dtype, device: torch.device) -> None:
        self._names, self._dtype, self._device = names, dtype, device

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if tensor.is_meta:
            return tensor
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        is_factor = name.endswith(("norm.weight", "layer_scalar", ".scale", ".per_expert_scale"))
        return tensor.normal_(float(is_factor), SPREAD, generator=generator)
