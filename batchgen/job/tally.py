"""Sums chunks' totals from the files: a part's footer, or else the last mark of its journal."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from batchgen.job.folder import OutputFolder
from batchgen.job.journal import glance, replay
from batchgen.job.manifest import Manifest
from batchgen.job.parts import read_totals
from batchgen.job.totals import Totals


def sum_chunks(folder: OutputFolder, manifest: Manifest, chunks: range) -> tuple[Totals, int]:
    """The totals of these chunks, and how many of them are finished."""
    folder = manifest.bind(folder)
    # Journals go first: one that is deleted meanwhile then has its part in the listing.
    unfinished = {chunk: totals for chunk, totals, _ in _journals(folder, manifest, chunks)}
    parts = {chunk for chunk in folder.finished() if chunk in chunks}
    for chunk in folder.reopened.intersection(folder.parts() if folder.reopened else (), chunks):
        unfinished[chunk] = unfinished.get(chunk, Totals()) + manifest.reopening.kept[chunk]
    # On a cluster's file system the time goes to waiting for each footer.
    with ThreadPoolExecutor(16) as pool:
        totals = sum(pool.map(read_totals, map(folder.part, sorted(parts))), Totals())
    return sum((t for chunk, t in unfinished.items() if chunk not in parts), totals), len(parts)


def saved_work(folder: OutputFolder, manifest: Manifest) -> str:
    """A word that changes when, and only when, work has been saved. It reads no part."""
    folder = manifest.bind(folder)
    journals, parts = list(_journals(folder, manifest, range(manifest.chunks))), folder.finished()
    saved = sum(t.samples_done + tokens for chunk, t, tokens in journals if chunk not in parts)
    return f"{len(parts)}-{saved}"


def _journals(
    folder: OutputFolder, manifest: Manifest, chunks: range
) -> Iterator[tuple[int, Totals, int]]:
    """Each chunk with a journal, its totals, and the tokens of all its samples."""
    for chunk, attempts in folder.attempts().items():
        if chunk not in chunks or (seen := glance(folder.journal(chunk, attempts[0]))) is None:
            continue
        if seen.totals is not None:
            yield chunk, seen.totals, seen.tokens
        else:
            samples = replay(folder, chunk, attempts)
            tokens = sum(len(sample.tokens) for sample in samples.values())
            yield chunk, Totals.of(samples, manifest.first_sample(chunk)), tokens
