"""The Parquet part of one chunk, and the totals in its footer."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.engine.request import Sample
from batchgen.errors import Failure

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

    @classmethod
    def of(cls, numbered: Mapping[int, Sample], first: int) -> Self:
        """Sum a chunk's finished samples. `first` is the job-wide index of its sample 0."""
        samples = [sample for sample in numbered.values() if sample.finish_reason]
        early = [s.finish_reason for i, s in numbered.items() if first + i < EARLY_SAMPLES]
        return cls(
            samples_done=len(samples),
            errors=sum(s.finish_reason == "error" for s in samples),
            truncated=sum(s.finish_reason == "length" for s in samples),
            prompt_tokens=sum(s.prompt_tokens for s in samples),
            cached_tokens=sum(s.cached_tokens for s in samples),
            completion_tokens=sum(len(s.tokens) for s in samples),
            draft_tokens=sum(s.draft_tokens for s in samples),
            accepted_tokens=sum(s.accepted_tokens for s in samples),
            early_errors=early.count("error"),
            early_truncated=early.count("length"),
            loops=sum(s.finish_reason == "loop" for s in samples),
        )

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(**{name: value + vars(other)[name] for name, value in vars(self).items()})


def sum_samples(table: pa.Table, n: int) -> Totals:
    """Compute the totals of a part's table, or of a subset of its rows."""
    positions = table["row_index"].to_numpy() * n + table["sample_index"].to_numpy()
    reasons = table["finish_reason"].to_numpy()
    errors, truncated, early = reasons == "error", reasons == "length", positions < EARLY_SAMPLES
    return Totals(
        samples_done=len(table),
        errors=int(errors.sum()),
        truncated=int(truncated.sum()),
        loops=int((reasons == "loop").sum()),
        early_errors=int(errors[early].sum()),
        early_truncated=int(truncated[early].sum()),
        **{name: int(table[name].to_numpy().sum()) for name in SUMMED_COLUMNS},
    )


def open_writer(file: BinaryIO, table: pa.Table) -> pq.ParquetWriter:
    # Statistics, dictionaries and batches would each hold copies of a huge cell.
    frugal = {"write_statistics": False, "use_dictionary": False, "write_batch_size": 1}
    options = frugal if table.get_total_buffer_size() > MOST_COPIED_BYTES else {}
    return pq.ParquetWriter(
        file, table.schema, compression="zstd", write_page_checksum=True, **options
    )


def write_part(file: BinaryIO, table: pa.Table, n: int, round: int) -> None:
    with open_writer(file, table) as writer:
        writer.write_table(table)
        footer = {"round": round, "totals": asdict(sum_samples(table, n))}
        writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer)})


def read_part(path: Path, columns: Iterable[str]) -> pa.Table:
    with _reading_part(path), pq.ParquetFile(path, page_checksum_verification=True) as file:
        return file.read(list(columns), use_threads=False)


def read_totals(path: Path) -> Totals:
    with _reading_part(path):
        return Totals(**_footer(path)["totals"])


def read_round(path: Path) -> int:
    with _reading_part(path):
        return _footer(path)["round"]


def _footer(path: Path) -> dict[str, Any]:
    return json.loads(pq.read_metadata(path).metadata[FOOTER_KEY])


@contextmanager
def _reading_part(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, ValueError, KeyError, TypeError) as error:
        raise Failure(
            f"{path} is damaged, or batchgen did not write it ({error}). "
            "Delete it and run the job again to regenerate it."
        ) from error
