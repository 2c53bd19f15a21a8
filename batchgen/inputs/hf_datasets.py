"""Reads a `save_to_disk` folder or a Hub dataset, through `datasets`, which is slow to import."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.files import kind_of
from batchgen.inputs.listing import cached_fingerprints
from batchgen.inputs.shards import fingerprint_all
from batchgen.inputs.staging import Block, Source, in_blocks, write_once
from batchgen.settings import TextSettings

BATCH_ROWS = 256


def is_hub_name(pattern: str) -> bool:
    path = Path(pattern)
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", pattern)
    return bool(named) and not path.parent.exists() and kind_of(path) is None


def saved_source(folder: Path, split: str | None, staging: Path, edition: int) -> Source:
    import datasets

    if "::" in str(folder):
        raise Refusal(f"`datasets` would read the :: in {folder} as part of a URL. Rename it.")
    with _opening(str(folder), "a save_to_disk folder"):
        dataset = datasets.load_from_disk(str(folder), keep_in_memory=False)
    if isinstance(dataset, dict):
        dataset = dataset[_choose_split(str(folder), list(dataset), split)]
    files = [Path(file["filename"]) for file in dataset.cache_files]
    hashes = partial(cached_fingerprints, files, staging, edition)
    identify = hashes if edition > 1 else partial(fingerprint_all, files)
    return Source(folder.name, identify, partial(_blocks, dataset))


def hub_sources(name: str, text: TextSettings, staging: Path) -> list[Source]:
    """Return a source for each file of a Hub dataset. Once converted, they need no network."""
    config, wanted = text.input_dataset_config, text.input_dataset_split

    @cache
    def splits(commit: str) -> Any:
        import datasets

        return datasets.load_dataset(name, config, revision=commit, streaming=True)

    def blocks(file: int) -> Iterator[Block]:
        with _opening(name, "a path or a Hub dataset"):
            yield from _blocks(splits(pin["commit"])[pin["split"]].shard(pin["files"], file))

    path = staging / re.sub(r"[^\w.-]", "--", f"{name}.{config}.{wanted}.json")
    if not path.exists():
        from huggingface_hub import dataset_info

        with _opening(name, "a path or a Hub dataset"):
            commit = dataset_info(name).sha
            split = _choose_split(name, list(splits(commit)), wanted)
        pin = {"commit": commit, "split": split, "files": splits(commit)[split].num_shards}
        write_once(path, lambda file: file.write(json.dumps(pin).encode()))
    pin = json.loads(path.read_bytes())
    return [
        Source(f"{Path(name).name}-{i}", partial(list, (name, config, pin, i)), partial(blocks, i))
        for i in range(pin["files"])
    ]


def _choose_split(name: str, splits: list[str], wanted: str | None) -> str:
    split = wanted or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise Refusal(
            f"{name} has the splits {', '.join(splits)}. Name one with --input-dataset-split."
        )
    return split


def _blocks(dataset: Any) -> Iterator[Block]:
    join = partial(pa.concat_tables, promote_options="permissive")
    return in_blocks(dataset.with_format("arrow").iter(BATCH_ROWS), lambda t: t.nbytes, join)


@contextmanager
def _opening(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as error:  # `datasets` and its HTTP client share no base class.
        raise Refusal(f"Can't open --input {name} as {what}: {error}") from error
