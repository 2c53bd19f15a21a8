"""Which of a folder's files hold its weights, and which tensors they hold, by transformers' rules.

Every path to a model, a draft model, an EAGLE-3 head or a fingerprint begins here.
"""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from zipfile import is_zipfile

import torch
from torch import Tensor

from batchgen.errors import Refusal
from batchgen.model.loader.sequential import open_safetensors
from batchgen.model.repository import Repository, read_object

# transformers loads the first of these that a folder has, and nothing else.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
# torch.distributed.checkpoint's files, each of which has only pieces of the tensors.
TRAINING_SHARDS = "shard-?????-model-?????-of-?????.safetensors"


class Location(NamedTuple):
    path: Path
    key: str  # the tensor's name in that file


def find_weight_files(repository: Repository, explicit: str | None = None) -> list[Path]:
    """The files in the order of loading, or none. Only these are downloaded.

    `explicit` is the config's `transformers_weights`, which names a file or an index.
    """
    if piece := next(repository.folder.glob(TRAINING_SHARDS), None):
        raise Refusal(
            f"{piece} is one rank's piece of a training checkpoint. Load the folder with "
            "transformers, and write a new one with save_pretrained."
        )
    entry = explicit or next(filter(repository.has, ENTRY_FILES), None)
    if entry is None:
        return _without_index(repository)
    (path,) = files = _fetch_listed(repository, [entry], "config.json")
    if path.name.endswith(".index.json"):
        shards = read_object(path).get("weight_map")
        if not (isinstance(shards, dict) and shards):
            raise Refusal(f"{path} has no weight_map. Download or save the model again.")
        files = _fetch_listed(repository, sorted(set(map(str, shards.values()))), entry)
    return files


def _fetch_listed(repository: Repository, names: list[str], listed_in: str) -> list[Path]:
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise Refusal(f"{repository.folder / listed_in} names {name}, outside its folder.")
    for path in (paths := repository.fetch(names)):
        if not path.is_file():
            raise Refusal(f"{path} is missing, though {listed_in} names it. Download it again.")
    return paths


def _without_index(repository: Repository) -> list[Path]:
    """transformers would load nothing. The safetensors files will do if none repeats a tensor."""
    files = [path for path in repository.fetch_all_safetensors() if path.name not in ADAPTER_FILES]
    owners: dict[str, Path] = {}
    for path in files:
        for key in open_tensors(path):
            if owners.setdefault(key, path) != path:
                raise Refusal(
                    f"{repository.folder} has no {ENTRY_FILES[1]}, and both {owners[key].name} and "
                    f"{path.name} hold {key}. Remove the files of the older save."
                )
    return files


def list_tensors(files: Sequence[Path]) -> dict[str, Location]:
    """An index only lists the files. If several hold a tensor, the last one's counts."""
    return {key: Location(path, key) for path in files for key in open_tensors(path)}


def is_pickled(path: Path) -> bool:
    return path.suffix != ".safetensors"


class MappedSafetensors(Mapping[str, Tensor]):
    def __init__(self, path: Path) -> None:
        self._file = open_safetensors(path)
        self._keys = dict.fromkeys(self._file.keys())

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._keys:
            raise KeyError(key)
        return self._file.get_tensor(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def open_tensors(path: Path) -> Mapping[str, Tensor]:
    """A file's tensors on the CPU. Their pages are read when they are touched."""
    if not is_pickled(path):
        return MappedSafetensors(path)
    try:
        found = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
    except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise Refusal(f"Can't load the weights in {path}: {error}") from error
    if not isinstance(found, dict):
        raise Refusal(f"Can't load the weights in {path}: it holds no state dict.")
    return {key: value.detach() for key, value in found.items() if torch.is_tensor(value)}
