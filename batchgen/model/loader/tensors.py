"""A checkpoint's tensors by name, read when they are asked for."""

import re
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from batchgen.errors import Refusal
from batchgen.model.loader import sequential

# A file's pages count as this process's memory until it is closed.
MOST_MAPPED_BYTES = 2**27
SPREAD = 0.02


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """Return the whole tensor, which must have `shape` if one is given."""


def plain_name(name: str) -> str:
    """Normalise a weight's name, whose prefixes differ between a class and its checkpoints."""
    name = re.sub(r"^((language_)?model\.)+", "", name)
    return name.replace(".block_sparse_moe.", ".mlp.")


class MappedFiles:
    """Tensors on the CPU, whose pages are read when they are touched."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._file: Any = None
        self._mapped = 0

    def get(self, path: Path, name: str) -> Tensor:
        if path != self._path or self._mapped > MOST_MAPPED_BYTES:
            self._file, self._path, self._mapped = sequential.open_safetensors(path), path, 0
        tensor: Tensor = self._file.get_tensor(name)
        self._mapped += tensor.nbytes
        return tensor


class StoredTensors:
    """Reads whole tensors from safetensors files. The caller must copy the part that it keeps."""

    def __init__(self, folder: Path, files: list[Path], device: torch.device) -> None:
        self._folder = folder
        self._locations: dict[str, tuple[Path, str]] = {}
        for path in files:
            names: list[str] = sequential.open_safetensors(path).keys()
            self._locations |= {plain_name(name): (path, name) for name in names}
        in_order = sequential.reads_sequentially(device)
        self._files = sequential.ReadAhead(files, device) if in_order else MappedFiles()

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._locations

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise Refusal(
                f"{self._folder} has no safetensors file with the weight {name}. "
                "Download or save it again."
            )
        path, stored_name = self._locations[plain_name(name)]
        tensor = self._files.get(path, stored_name)
        if shape and tensor.shape != shape:
            raise Refusal(
                f"{stored_name} in {path} is {list(tensor.shape)}, and by the model's config "
                f"should be {list(shape)}."
            )
        return tensor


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
        return tensor.normal_(float(name.endswith("norm.weight")), SPREAD, generator=generator)
