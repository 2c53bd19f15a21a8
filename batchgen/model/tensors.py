"""A checkpoint's tensors by name, read only where they are touched."""

import re
import zlib
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from batchgen.errors import Refusal

# A file's pages count as this process's memory until it is closed.
MOST_MAPPED_BYTES = 2**27
SPREAD = 0.02


class Tensors(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """It must have `shape`, if one is given."""


def plain_name(name: str) -> str:
    """Without the prefixes that differ between a class and its checkpoints."""
    name = re.sub(r"^((language_)?model\.)+", "", name)
    return name.replace(".block_sparse_moe.", ".mlp.")


class StoredTensors:
    def __init__(self, folder: Path, files: list[Path]) -> None:
        self._folder = folder
        self._places: dict[str, tuple[Path, str]] = {}
        self._path, self._mapped = folder, 0
        for path in files:
            self._file = self._open(path)
            names: list[str] = self._file.keys()
            self._places |= {plain_name(name): (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return plain_name(name) in self._places

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise Refusal(
                f"{self._folder} has no safetensors file with the weight {name}. "
                "Download or save it again."
            )
        path, stored_name = self._places[plain_name(name)]
        if path != self._path or self._mapped > MOST_MAPPED_BYTES:
            self._file = self._open(path)
        tensor: Tensor = self._file.get_tensor(stored_name)
        self._mapped += tensor.nbytes
        if shape and tensor.shape != shape:
            raise Refusal(
                f"{stored_name} in {path} is {list(tensor.shape)}, and by the model's config "
                f"should be {list(shape)}."
            )
        return tensor

    def _open(self, path: Path) -> Any:
        self._path, self._mapped = path, 0
        try:
            return safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise Refusal(f"Can't load the weights in {path}: {error}") from error


class RandomTensors:
    """Each depends on its name alone, so that every rank takes its share of the same one."""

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
