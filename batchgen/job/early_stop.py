"""Stops a job whose first samples show that the rest of its allocation would be wasted."""

from collections import Counter, deque
from collections.abc import Callable

from batchgen.errors import Failure
from batchgen.settings import Safeguards
from batchgen.store.folder import OutputFolder
from batchgen.store.journal import replay
from batchgen.store.manifest import Manifest, unless_reopened
from batchgen.store.parts import EARLY_SAMPLES, Totals, read_footer, read_part
from batchgen.store.status import journal_totals

# The most chunks that a worker reads when it starts or ends, and to find an error to quote.
FEW_EARLY_CHUNKS = 8


class MostlyFailing(Failure):
    """Too many of the first samples failed, so a rerun with the same flags would stop too."""


class EarlyWatch:
    """Counts the failures among the first samples, reading a few of their chunks at a time.

    It reads only the files, so all workers reach the same answer without communicating.
    """

    def __init__(self, folder: OutputFolder, manifest: Manifest, safeguards: Safeguards) -> None:
        self._folder, self._manifest, self._safeguards = manifest.bind(folder), manifest, safeguards
        self._unfinished = deque(manifest.early_chunks)  # the next to be read first
        self._failures: dict[int, tuple[int, int]] = {}  # by chunk: errors, and truncated samples

    def check(self, attempts_of: Callable[[int], list[int]], most_chunks: int) -> None:
        """Read the next chunks, and raise if too many samples have failed."""
        for _ in range(min(most_chunks, len(self._unfinished))):
            self._read(chunk := self._unfinished.popleft(), attempts_of(chunk))
        self._judge(attempts_of)

    def read_first(self, chunk: int) -> None:
        if chunk in self._unfinished:
            self._unfinished.remove(chunk)
            self._unfinished.appendleft(chunk)

    def _read(self, chunk: int, attempts: list[int]) -> None:
        folder, totals = self._folder, Totals()
        footer = (
            read_footer(part, folder.identity) if (part := folder.part(chunk)).exists() else None
        )
        if footer and (chunk not in folder.reopened or footer.round == folder.round):
            totals = footer.totals
        else:
            self._unfinished.append(chunk)
            if attempts and (saved := journal_totals(folder, self._manifest, chunk, attempts)):
                totals = saved[0]
            if footer:
                totals += self._manifest.reopening.kept[chunk]
        self._failures[chunk] = (totals.early_errors, totals.early_truncated)

    def _judge(self, attempts_of: Callable[[int], list[int]]) -> None:
        errors, truncated = (sum(counts[i] for counts in self._failures.values()) for i in (0, 1))
        safeguards = self._safeguards
        among = f"of the first {min(EARLY_SAMPLES, self._manifest.samples):,} samples"
        if errors > safeguards.max_error_share * EARLY_SAMPLES:
            raise MostlyFailing(
                f"At least {errors:,} {among} are errors, such as: "
                f"{self._commonest_error(attempts_of)}. Fix the cause and choose a new --output, "
                f"or raise --max-error-share from {safeguards.max_error_share} to go on."
            )
        if truncated > safeguards.max_truncated_share * EARLY_SAMPLES:
            raise MostlyFailing(
                f"At least {truncated:,} {among} were cut at the length limit. Raise "
                "--max-tokens and choose a new --output, or raise --max-truncated-share from "
                f"{safeguards.max_truncated_share} to go on."
            )

    def _commonest_error(self, attempts_of: Callable[[int], list[int]]) -> str:
        folder, errors = self._folder, list[str | None]()
        column = self._manifest.recipe.column("error")
        worst = sorted(self._failures, key=self._failures.__getitem__, reverse=True)
        for chunk in worst[:FEW_EARLY_CHUNKS]:
            saved = replay(folder, chunk, attempts_of(chunk))
            errors += [sample.error for number, sample in saved.items() if number >= 0]
            if folder.looks_finished(chunk):
                errors += read_part(folder.part(chunk), [column], folder.identity)[0].to_pylist()
        counts = Counter(filter(None, errors))
        return max(counts, key=counts.__getitem__, default=f"see the `{column}` column")


def check_early_samples(
    folder: OutputFolder,
    manifest: Manifest,
    safeguards: Safeguards,
    most_chunks: int = EARLY_SAMPLES,
) -> None:
    """Raise if too many of the first samples failed, going by at most this many of their chunks."""
    attempts = manifest.bind(folder).attempts()
    with unless_reopened(folder, manifest):
        EarlyWatch(folder, manifest, safeguards).check(lambda c: attempts.get(c, []), most_chunks)
