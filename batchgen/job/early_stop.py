"""Stops a job whose first samples show that the rest of its allocation would be wasted."""

from collections import Counter

import pyarrow.parquet as pq

from batchgen.errors import Failure
from batchgen.settings import Safeguards
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import replay
from batchgen.store.manifest import Manifest
from batchgen.store.parts import EARLY_SAMPLES
from batchgen.store.status import sum_chunks


class MostlyFailing(Failure):
    """Too many of the first samples failed, so a rerun with the same flags would stop too."""


def check_early_samples(folder: OutputFolder, manifest: Manifest, safeguards: Safeguards) -> bool:
    """Raise if too many of the first samples failed. True once they are all in parts.

    It reads only the files, so all workers reach the same answer without communicating.
    """
    folder, chunks = manifest.bind(folder), manifest.early_chunks
    totals, parts = sum_chunks(folder, manifest, chunks)
    among = f"of the first {min(EARLY_SAMPLES, manifest.samples):,} samples"
    if totals.early_errors > safeguards.max_error_share * EARLY_SAMPLES:
        raise MostlyFailing(
            f"At least {totals.early_errors:,} {among} are errors, such as: "
            f"{_commonest_error(folder, chunks)}. Fix the cause and choose a new --output, or "
            f"raise --max-error-share from {safeguards.max_error_share} to go on."
        )
    if totals.early_truncated > safeguards.max_truncated_share * EARLY_SAMPLES:
        raise MostlyFailing(
            f"At least {totals.early_truncated:,} {among} were cut at the length limit. Raise "
            "--max-tokens and choose a new --output, or raise --max-truncated-share from "
            f"{safeguards.max_truncated_share} to go on."
        )
    return parts == len(chunks)


def _commonest_error(folder: OutputFolder, chunks: range) -> str:
    errors: list[str | None] = []
    for chunk, attempts in folder.attempts().items():
        if chunk in chunks:
            errors += [sample.error for sample in replay(folder, chunk, attempts).values()]
    for chunk in folder.finished().intersection(chunks):
        errors += pq.read_table(folder.part(chunk), columns=["error"])["error"].to_pylist()
    counts = Counter(filter(None, errors))
    return max(counts, key=counts.__getitem__, default="see the `error` column")
