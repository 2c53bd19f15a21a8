"""Reads a checkpoint onto the GPU, in a form that transformers' loader takes.

The loader still renames, converts, ties and checks the weights. Left to itself it would map the
files, and could place tensors on a GPU only with the `accelerate` package.
"""

import json
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from batchgen.model.loader.sequential import Entry, SequentialReader, list_entries


class Preloaded:
    """Stands in for a safetensors slice, which the loader takes with `[...].to(device, dtype)`."""

    def __init__(self, entry: Entry, tensor: Tensor, device: torch.device) -> None:
        self._entry, self._device = entry, device
        self._tensor: Tensor | None = tensor

    def __getitem__(self, everything: object) -> Self:
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        """Return the GPU tensor and drop our reference, so that a conversion can free it."""
        tensor, self._tensor = self._tensor, None
        if tensor is None or tensor.dtype != dtype:
            # Read it again, since a weight that stays in float32 must not have been rounded. The
            # loader calls this from several threads, so each call needs its own reader.
            ((_, tensor),) = SequentialReader(self._device).read([self._entry])
        return tensor.to(dtype=dtype)


def preload(files: list[Path], dtype: torch.dtype, device: torch.device) -> dict[str, Preloaded]:
    """Read all tensors, casting each as it arrives so that the GPU never holds two copies."""
    listed = [list_entries(path) for path in files]
    reader = SequentialReader(device)
    return {
        entry.name: Preloaded(entry, t.to(dtype) if t.is_floating_point() else t, device)
        for entries in listed
        for entry, t in reader.read(entries)
    }


def files_to_preload(folder: Path, config: PreTrainedConfig) -> list[Path]:
    """The safetensors files that transformers would load; none if it would do anything else."""
    if getattr(config, "transformers_weights", None) or (folder / ADAPTER_CONFIG_NAME).exists():
        return []
    if (single := folder / SAFE_WEIGHTS_NAME).is_file():
        return [single]
    if (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        return [folder / name for name in sorted(names)]
    return []
