"""Sums chunks' totals from the files: a part's footer, or else the last mark of its journal."""

from concurrent.futures import ThreadPoolExecutor

from batchgen.job.folder import OutputFolder
from batchgen.job.journal import glance, replay
from batchgen.job.manifest import Manifest
from batchgen.job.parts import read_totals
from batchgen.job.totals import Totals


def sum_chunks(folder: OutputFolder, manifest: Manifest, chunks: range) -> tuple[Totals, int]:
    """The totals of these chunks, and how many of them have a part."""
    # Journals go first: one that is deleted meanwhile then has its part in the listing.
    unfinished = {
        chunk: _journal_totals(folder, chunk, attempts, manifest.first_sample(chunk))
        for chunk, attempts in folder.attempts().items()
        if chunk in chunks
    }
    parts = {chunk for chunk in folder.parts() if chunk in chunks}
    # On a cluster's file system the time goes to waiting for each footer.
    with ThreadPoolExecutor(16) as pool:
        totals = sum(pool.map(read_totals, map(folder.part, sorted(parts))), Totals())
    return sum((t for chunk, t in unfinished.items() if chunk not in parts), totals), len(parts)


def _journal_totals(folder: OutputFolder, chunk: int, attempts: list[int], first: int) -> Totals:
    try:
        marked = glance(folder.journal(chunk, attempts[0])).totals
    except FileNotFoundError:
        return Totals()
    return marked or Totals.of(replay(folder, chunk, attempts), first)
