"""Reads every part, to show that each sample is there exactly once."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from batchgen.errors import Failure
from batchgen.store.columns import part_columns, sample_columns
from batchgen.store.folder import OutputFolder, RoundFolder, names_in, printable
from batchgen.store.manifest import Manifest
from batchgen.store.parts import BadPart, iter_part, part_name
from batchgen.store.rounds import confirm_replaced
from batchgen.store.status import Status, read_status_of


def find_problems(folder: OutputFolder, manifest: Manifest) -> Iterator[str]:
    """Yield a message for each missing, outdated, damaged or foreign file, with its remedy."""
    folder, parts = manifest.bind(folder), folder.parts()
    for chunk in range(manifest.chunks):
        rows = manifest.chunk_rows(chunk)
        name = printable(f"{folder.part(chunk)} (rows {rows[0]} to {rows[-1]})")
        try:
            if chunk not in parts:
                yield f"{name} is missing. Run the job again to generate it."
            elif folder.is_outdated(chunk):
                yield f"{name} is reopened. Run the job again to finish it."
            elif damage := _damage(folder, manifest, chunk):
                yield f"{name} is damaged: {damage}. Delete it and run the job again."
        except BadPart as error:
            yield printable(str(error))
    yield from _strays(folder, manifest, "")


def confirm_complete(folder: OutputFolder, manifest: Manifest) -> Status:
    """Check from the footers alone that the parts of a job that looks complete are its own."""
    confirm_replaced(manifest.bind(folder))
    status = read_status_of(folder, manifest)
    if stray := next(_strays(folder, manifest, "part-"), None):
        raise Failure(stray)
    if status.totals.samples_done != manifest.samples:
        raise Failure(
            f"{folder.root} holds {status.totals.samples_done:,} samples instead of "
            f"{manifest.samples:,}. `batchgen verify` names the parts that are wrong."
        )
    return status


def _strays(folder: OutputFolder, manifest: Manifest, prefix: str) -> Iterator[str]:
    for name in sorted(set(names_in(folder.root)) - set(map(part_name, range(manifest.chunks)))):
        if name.startswith(prefix) and not name.startswith((".", "_")):
            path = printable(str(folder.root / name))
            yield f"{path} is not a part of this job, but would be read as one. Move it away."


def _damage(folder: RoundFolder, manifest: Manifest, chunk: int) -> str | None:
    recipe, disorder = manifest.recipe, "it does not hold each of its samples once and in order"
    position = manifest.first_sample(chunk)
    for batch in iter_part(folder.part(chunk), None, folder.identity):
        if batch.schema.names != part_columns(manifest.schema, recipe):
            return "it has other columns than this job writes"
        try:
            # An input column is copied as it is, even with text that is not UTF-8.
            batch.validate()
            batch.select(list(sample_columns(recipe))).validate(full=True)
        except pa.ArrowInvalid as error:
            return " ".join(str(error).split()).rstrip(".")
        indices = [
            batch[recipe.column(name)].to_numpy(False) for name in ("row_index", "sample_index")
        ]
        if not np.array_equal(indices, np.divmod(position + np.arange(len(batch)), recipe.n)):
            return disorder
        position += len(batch)
    return None if position == manifest.chunk_rows(chunk).stop * recipe.n else disorder
