"""The Parquet part of one chunk, whose footer has its totals and says whose part it is."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from batchgen.engine.request import Sample
from batchgen.errors import Failure
from batchgen.inputs.json_values import COMPANION
from batchgen.store.identity import Identity

# Early stopping judges a job by this many of its first samples, in input order.
EARLY_SAMPLES = 1000

FOOTER_KEY = b"batchgen"
SUMMED_COLUMNS = (
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "draft_tokens",
    "accepted_tokens",
)
TOTALS_COLUMNS = ("row_index", "sample_index", "finish_reason", *SUMMED_COLUMNS)
MOST_COPIED_BYTES = 2**26
PART_NAME = re.compile(r"part-(\d{6})\.parquet")
BATCH_BYTES = 2**24
# A part that may be larger than a batch is decoded in steps of at most this many samples.
STEP_SAMPLES = 16

StoredName = Callable[[str], str]  # as `Recipe.column`


@dataclass(frozen=True)
class Totals:
    samples_done: int = 0
    errors: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    early_errors: int = 0
    early_truncated: int = 0
    loops: int = 0
    dropped: int = 0  # rollouts that returned None

    @classmethod
    def of(cls, numbered: Mapping[int, Sample], first: int) -> Self:
        """Sum a chunk's finished samples. `first` is the job-wide index of its sample 0.

        A rollout's calls have negative numbers. They count only through their sample.
        """
        numbered = {number: sample for number, sample in numbered.items() if number >= 0}
        samples = [sample for sample in numbered.values() if sample.finish_reason]
        early = [s.finish_reason for i, s in numbered.items() if first + i < EARLY_SAMPLES]
        return cls(
            samples_done=len(samples),
            errors=sum(s.finish_reason == "error" for s in samples),
            truncated=sum(s.finish_reason == "length" for s in samples),
            prompt_tokens=sum(s.prompt_tokens for s in samples),
            cached_tokens=sum(s.cached_tokens for s in samples),
            completion_tokens=sum(s.completion_tokens for s in samples),
            draft_tokens=sum(s.draft_tokens for s in samples),
            accepted_tokens=sum(s.accepted_tokens for s in samples),
            early_errors=early.count("error"),
            early_truncated=early.count("length"),
            loops=sum(s.finish_reason == "loop" for s in samples),
            dropped=sum(s.finish_reason == "dropped" for s in samples),
        )

    def to_record(self) -> dict[str, int]:
        """Format 1 has no `dropped`."""
        return {name: value for name, value in vars(self).items() if value or name != "dropped"}

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + vars(other)[name] for name, value in vars(self).items()})


def positions_of(table: pa.Table, n: int, column: StoredName) -> NDArray[np.int64]:
    """The job-wide index of each sample."""
    return table[column("row_index")].to_numpy() * n + table[column("sample_index")].to_numpy()


def sum_samples(table: pa.Table, n: int, column: StoredName = str) -> Totals:
    """Compute the totals of a part's table, or of a subset of its rows."""
    positions, reasons = positions_of(table, n, column), table[column("finish_reason")].to_numpy()
    errors, truncated, early = reasons == "error", reasons == "length", positions < EARLY_SAMPLES
    return Totals(
        samples_done=len(table),
        errors=int(errors.sum()),
        truncated=int(truncated.sum()),
        loops=int((reasons == "loop").sum()),
        dropped=int((reasons == "dropped").sum()),
        early_errors=int(errors[early].sum()),
        early_truncated=int(truncated[early].sum()),
        **{name: int(table[column(name)].to_numpy().sum()) for name in SUMMED_COLUMNS},
    )


def open_writer(file: BinaryIO, table: pa.Table) -> pq.ParquetWriter:
    # Statistics, dictionaries and batches would each hold copies of a huge cell.
    frugal = {"write_statistics": False, "use_dictionary": False, "write_batch_size": 1}
    options = frugal if table.get_total_buffer_size() > MOST_COPIED_BYTES else {}
    return pq.ParquetWriter(
        file, table.schema, compression="zstd", write_page_checksum=True, **options
    )


def part_name(chunk: int) -> str:
    return f"part-{chunk:06d}.parquet"


def write_part(
    file: BinaryIO,
    table: pa.Table,
    n: int,
    identity: Identity,
    chunk: int,
    column: StoredName = str,
) -> None:
    with open_writer(file, table) as writer:
        writer.write_table(table)
        footer = {
            "job": identity.job,
            "round": identity.round,
            "round_id": identity.rounds[-1],
            "chunk": chunk,
            "totals": sum_samples(table, n, column).to_record(),
        }
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})


class Footer(NamedTuple):
    round: int
    totals: Totals


class BadPart(Failure):
    """A part is damaged, or another job wrote it."""


def read_footer(path: Path, identity: Identity) -> Footer:
    with _open_part(path, identity) as (_, footer):
        return footer


def read_part(path: Path, columns: Iterable[str], identity: Identity) -> pa.Table:
    """Read columns whole. Use `iter_part` for input columns, which repeat for each sample."""
    names = list(columns)
    with _open_part(path, identity) as (file, _):
        return file.read(names, use_threads=False).select(names)


def iter_part(
    path: Path, columns: Iterable[str] | None, identity: Identity
) -> Iterator[pa.RecordBatch]:
    """Yield these columns, or all, in batches of about BATCH_BYTES. Raises BadPart.

    Cells are not validated: an input column may hold text that is not UTF-8.
    """
    with _open_part(path, identity) as (file, _):
        names = file.schema_arrow.names if columns is None else list(columns)
        # Until a grown job has rewritten it, a part may lack a companion that only new rows need.
        absent = [n for n in names if n.endswith(COMPANION) and n not in file.schema_arrow.names]
        stored, pieces, size = [name for name in names if name not in absent], [], 0
        for piece in file.iter_batches(_step(file), columns=stored, use_threads=False):
            for name in absent:
                piece = piece.append_column(name, pa.nulls(len(piece), pa.string()))
            pieces.append(piece.select(names))
            size += piece.get_total_buffer_size()
            if size >= BATCH_BYTES:
                yield from _joined(pieces)
                pieces, size = [], 0
        yield from _joined(pieces)


def _joined(pieces: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    if len(pieces) < 2:
        return pieces
    return pa.Table.from_batches(pieces).combine_chunks().to_batches()


def _step(file: pq.ParquetFile) -> int:
    """How many samples to decode at once.

    A cell that repeats may be stored once, so any sample may be as large as the whole stored part.
    """
    metadata = file.metadata
    stored = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
    return max(BATCH_BYTES // max(stored, 1), STEP_SAMPLES)


@contextmanager
def _open_part(path: Path, identity: Identity) -> Iterator[tuple[pq.ParquetFile, Footer]]:
    """The footer is checked on the open file, so what is then read is this job's."""
    try:
        # Given a path, Arrow would read `s3:x` as a URI and `~` as the home folder.
        with path.open("rb", buffering=0) as source:
            file = pq.ParquetFile(
                source, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True
            )
            yield file, _own_footer(path, file, identity)
    except MemoryError:
        raise
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise BadPart(
            f"{path} is damaged, or batchgen did not write it ({cause}). "
            "Delete it and run the job again to regenerate it."
        ) from error


def _own_footer(path: Path, file: pq.ParquetFile, identity: Identity) -> Footer:
    record = json.loads(file.metadata.metadata[FOOTER_KEY])
    # The first release wrote no ids, so its parts pass only in the rounds that it began.
    job, number = record.get("job", identity.job), record["round"]
    if job == identity.job and "job" in record and number > identity.round:
        raise BadPart(
            f"{path} is from a later round of this job. If the job has just been reopened, repeat "
            "this command. If not, it came from a copy: delete it and run the job again."
        )
    if job != identity.job or identity.rounds[number : number + 1] != (record.get("round_id", ""),):
        fault = "was written by another job"
    elif "chunk" in record and path.name != part_name(record["chunk"]):
        fault = f"is a copy of {part_name(record['chunk'])}"
    else:
        return Footer(number, Totals(**record["totals"]))
    raise BadPart(f"{path} {fault}. Delete it and run the job again to generate the right one.")
