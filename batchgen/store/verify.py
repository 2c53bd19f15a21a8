"""Reads every part, to show that each sample is there exactly once."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.errors import Failure
from batchgen.store.columns import part_columns
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import read_round, read_totals


def find_problems(folder: OutputFolder, manifest: Manifest) -> Iterator[str]:
    """Yield a message for each missing, outdated, damaged or foreign file, with its remedy."""
    folder, parts = manifest.bind(folder), folder.parts()
    for chunk in range(manifest.chunks):
        rows = manifest.chunk_rows(chunk)
        name = f"{folder.part(chunk)} (rows {rows[0]} to {rows[-1]})"
        if chunk not in parts:
            yield f"{name} is missing. Run the job again to generate it."
        elif _is_outdated(folder, chunk):
            yield f"{name} is reopened. Run the job again to finish it."
        elif damage := _damage(folder, manifest, chunk):
            yield f"{name} is damaged: {damage}. Delete it and run the job again."
    expected = {folder.part(chunk) for chunk in range(manifest.chunks)}
    for path in sorted(set(folder.root.iterdir()) - expected):
        if not path.name.startswith((".", "_")):
            yield f"{path} is not a part of this job, but would be read as one. Move it away."


def _is_outdated(folder: OutputFolder, chunk: int) -> bool:
    with suppress(Failure):
        return chunk in folder.reopened and read_round(folder.part(chunk)) < folder.round
    return False


def _damage(folder: OutputFolder, manifest: Manifest, chunk: int) -> str | None:
    path, rows, n = folder.part(chunk), manifest.chunk_rows(chunk), manifest.recipe.n
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            table = file.read()
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        return " ".join(str(error).split()).rstrip(".")
    if table.column_names != part_columns(manifest.schema, manifest.recipe):
        return "it has other columns than this job writes"
    indices = (table["row_index"].to_numpy(), table["sample_index"].to_numpy())
    if not np.array_equal(indices, (np.repeat(rows, n), np.tile(np.arange(n), len(rows)))):
        return "it does not hold each of its samples once and in order"
    try:
        read_totals(path)
    except Failure:
        return "its footer lacks batchgen's totals"
    return None
