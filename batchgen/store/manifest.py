"""The manifest, which pins everything that decides a job's text and its chunks."""

import base64
import json
import math
import random
import re
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from batchgen.errors import Refusal
from batchgen.inputs.shards import Shard
from batchgen.settings import Recipe
from batchgen.store.folder import (
    JOURNAL_NAME,
    MOST_CHUNKS,
    OutputFolder,
    RoundFolder,
    names_in,
    numbers_in,
    round_suffix,
    unless_gone,
)
from batchgen.store.identity import Identity, replaced
from batchgen.store.parts import EARLY_SAMPLES, BadPart, Totals

FORMAT = 2  # the latest. A job is written in format 1 unless it needs more
FORMAT_1_SETTINGS = frozenset(
    """
    begin_suppress_tokens chat_template chat_template_kwargs chat_tools_column choice
    continue_final_message document_column drop_final_message edition end_tokens frequency_penalty
    ignore_eos json_schema keep_columns keep_special_tokens kv_cache_dtype logprobs max_examples
    max_model_len max_tokens max_tokens_column min_p min_tokens n presence_penalty prompt_column
    prompt_template quantization raised_max_tokens reasoning_tags regex repetition_penalty seed
    seed_column split_tokens stop stop_on_loop suppress_tokens system_prompt temperature
    temperature_column token_ids tool_use_template tools_column top_k top_p truncate_documents
    """.split()  # noqa: SIM905
)
FEWEST_CHUNK_SAMPLES = 256
# At `--max-tokens`, a chunk should take one GPU no more than an hour or two.
MOST_CHUNK_TOKENS = 2**24
SCORED_PROMPT_TOKENS = 4096  # a guess, since no prompt has been tokenized yet
# With fewer chunks per worker, the last ones would leave the other workers idle for long.
CHUNKS_PER_WORKER = 16
# Up to this many parts are listed in a few calls to the file system.
FEW_CHUNKS = 4000


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    commit: str | None
    weights: str  # this and `tokenizer` are fingerprints, so the model's files may move
    tokenizer: str
    base: str | None = None  # an adapter's base, if that is in another folder or repository
    base_commit: str | None = None

    def __str__(self) -> str:
        return f"{self.name} at {self.commit}" if self.commit else self.name


@dataclass(frozen=True)
class Reopening:
    """Which samples a round redoes, in chunks that already have a part."""

    kept: dict[int, Totals] = field(default_factory=dict)  # by chunk, of samples not redone
    errors: bool = False
    truncated: bool = False
    top_up: bool = False  # whether the parts are from before `--n` was raised


class Segment(NamedTuple):
    """A run of chunks of one size. A job gets another when it grows."""

    first_chunk: int
    first_row: int
    rows_per_part: int


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json, on which all of a job's workers agree."""

    created: datetime
    model: ModelIdentity
    recipe: Recipe
    shards: list[Shard]
    schema: pa.Schema
    rows_per_part: int  # until the first of `later_segments`
    reopening: Reopening = field(default_factory=Reopening)
    later_segments: tuple[Segment, ...] = ()
    identity: Identity = field(default_factory=Identity.new, compare=False)

    @property
    def round(self) -> int:
        return self.identity.round

    @cached_property
    def rows(self) -> int:
        return count_rows(self.shards, self.recipe)

    @property
    def samples(self) -> int:
        return self.rows * self.recipe.n

    @cached_property
    def segments(self) -> tuple[Segment, ...]:
        return (Segment(0, 0, self.rows_per_part), *self.later_segments)

    @cached_property
    def chunks(self) -> int:
        return self.chunk_of(self.rows - 1) + 1

    @property
    def early_chunks(self) -> range:
        return range(self.chunk_of((min(EARLY_SAMPLES, self.samples) - 1) // self.recipe.n) + 1)

    def chunk_of(self, row: int) -> int:
        segment = self.segments[bisect_right(self.segments, row, key=attrgetter("first_row")) - 1]
        return segment.first_chunk + (row - segment.first_row) // segment.rows_per_part

    def chunk_rows(self, chunk: int) -> range:
        return range(self._first_row(chunk), min(self._first_row(chunk + 1), self.rows))

    def rows_in(self, chosen: NDArray[np.bool_]) -> int:
        """Count the rows of the chosen chunks. Only a segment's last chunk can be short."""
        rows, stops = 0, [*(s.first_chunk for s in self.later_segments), self.chunks]
        for (start, _, size), stop in zip(self.segments, stops, strict=True):
            if start < stop:
                rows += int(chosen[start : stop - 1].sum()) * size
                rows += len(self.chunk_rows(stop - 1)) if chosen[stop - 1] else 0
        return rows

    def first_sample(self, chunk: int) -> int:
        return self._first_row(chunk) * self.recipe.n

    def _first_row(self, chunk: int) -> int:
        number = bisect_right(self.segments, chunk, key=attrgetter("first_chunk")) - 1
        first_chunk, first_row, size = self.segments[number]
        return first_row + (chunk - first_chunk) * size

    def bind(self, folder: OutputFolder) -> RoundFolder:
        """Return `folder` with this manifest's identity and reopened chunks."""
        return RoundFolder(folder.root, self.identity, frozenset(self.reopening.kept))

    def is_complete(self, folder: OutputFolder) -> bool:
        """Whether each chunk has a part, going by names alone."""
        folder = self.bind(folder)
        if self.chunks > FEW_CHUNKS and not all(map(folder.looks_finished, self._likely(folder))):
            return False
        return folder.finished().issuperset(range(self.chunks))

    def _likely(self, folder: RoundFolder) -> list[int]:
        """A few chunks that are likely to be unfinished. One that is saves listing every part."""
        chunks = [self.chunks - 1, *random.sample(range(self.chunks), 2)]
        with unless_gone():
            chunks = numbers_in(islice(names_in(folder.work), 4), JOURNAL_NAME) + chunks
        return random.sample(sorted(folder.reopened), min(len(folder.reopened), 2)) + chunks

    def to_json(self) -> bytes:
        recipe, off = asdict(self.recipe), vars(Recipe(max_model_len=0))
        recipe = {k: v for k, v in recipe.items() if k in FORMAT_1_SETTINGS or v != off[k]}
        kept = {chunk: totals.to_record() for chunk, totals in self.reopening.kept.items()}
        reopening = vars(self.reopening) | {"kept": kept}
        if not self.reopening.top_up:
            del reopening["top_up"]
        is_format_1 = recipe.keys() <= FORMAT_1_SETTINGS and not self.reopening.top_up
        record = {
            "format": 1 if is_format_1 else FORMAT,
            "created": self.created.isoformat(),
            "model": asdict(self.model),
            "recipe": recipe,
            "rows_per_part": self.rows_per_part,
            "schema": base64.b64encode(self.schema.serialize()).decode(),
            "shards": [asdict(shard) for shard in self.shards],
            "later_segments": [segment._asdict() for segment in self.later_segments],
            "identity": asdict(self.identity),
            "round": self.round,
            "reopening": reopening,
        }
        return json.dumps(record, indent=1).encode()

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        recipe: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in record["recipe"].items()
        }
        reopening = record.get("reopening", {"kept": {}})
        reopening["kept"] = {int(c): Totals(**totals) for c, totals in reopening["kept"].items()}
        return cls(
            created=datetime.fromisoformat(record["created"]),
            model=ModelIdentity(**record["model"]),
            recipe=Recipe(**recipe),
            shards=[Shard(**shard) for shard in record["shards"]],
            schema=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(record["schema"]))),
            rows_per_part=record["rows_per_part"],
            reopening=Reopening(**reopening),
            later_segments=tuple(Segment(**s) for s in record.get("later_segments", ())),
            identity=Identity.of(record),
        )


def count_rows(shards: list[Shard], recipe: Recipe) -> int:
    rows = sum(shard.rows for shard in shards)
    return min(rows, recipe.max_examples or rows)


def choose_rows_per_part(
    rows: int, recipe: Recipe, wanted: int | None, workers: int, stored: Manifest | None = None
) -> int:
    """Size a chunk at about √(samples), which keeps both the parts and their number small.

    If the `stored` job grows to `rows`, this is the size for its new rows.
    """
    fewest = -(-rows // MOST_CHUNKS)
    if wanted is not None:
        if wanted < fewest:
            raise Refusal(f"--rows-per-part must be at least {fewest} for {rows:,} rows.")
        return wanted
    # A worker holds a chunk's log probabilities until its part is written, so they count as tokens.
    tokens = min(recipe.max_tokens, recipe.max_model_len) * max(recipe.top_logprobs, 1)
    tokens += SCORED_PROMPT_TOKENS * recipe.prompt_logprobs
    most_samples = max(MOST_CHUNK_TOKENS // tokens, 1)
    samples = min(max(math.isqrt(rows * recipe.n), FEWEST_CHUNK_SAMPLES), most_samples)
    size = -(-samples // recipe.n)
    if workers > 1:
        size = min(size, rows // (CHUNKS_PER_WORKER * workers))
    size = max(size, fewest)
    if stored is not None and (left := -(-rows // size) - stored.chunks) > 0:
        # Chunks up to twice as large make up for the small parts that the job already has.
        even = -(-(rows - stored.rows) // left)
        size = max(size, min(even, 2 * size, most_samples // recipe.n))
    return size


def read_manifest(folder: OutputFolder) -> Manifest | None:
    """Read the latest round's manifest. None if no job has begun in this folder."""
    if not folder.state.exists():
        return None
    path = OutputFolder(folder.root).manifest
    try:
        record = json.loads(path.read_bytes())
        if record["format"] <= FORMAT:
            suffix = round_suffix(Identity.of(record))
            pattern = re.compile(rf"round-(\d+){suffix}")
            if latest := max(numbers_in(names_in(folder.state), pattern), default=0):
                path = folder.state / f"round-{latest}{suffix}" / path.name
                record = json.loads(path.read_bytes())
        if record["format"] > FORMAT or record["recipe"].keys() - {f.name for f in fields(Recipe)}:
            raise Refusal(f"{folder.root} was written by a later batchgen. Upgrade to open it.")
        return Manifest.from_record(record)
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise Refusal(
            f"Can't read {path}: {error!r}. Restore it, or choose a new --output."
        ) from error


def require_same_job(folder: OutputFolder, identity: Identity) -> Manifest:
    """The latest manifest of the job with this identity. Fails if the folder no longer holds it."""
    try:
        manifest = read_manifest(folder)
    except Refusal as refusal:
        raise replaced(folder.root) from refusal
    if manifest is None or not manifest.identity.continues(identity):
        raise replaced(folder.root)
    return manifest


@contextmanager
def unless_reopened(folder: OutputFolder, manifest: Manifest) -> Iterator[None]:
    """Suppress the error for a part that a round after `manifest`'s has replaced meanwhile."""
    try:
        yield
    except BadPart:
        if require_same_job(folder, manifest.identity).round == manifest.round:
            raise


def require_manifest(folder: OutputFolder) -> Manifest:
    manifest = read_manifest(folder)
    if manifest is None:
        raise Refusal(f"No job has begun in {folder.root}. Name the --output folder of a run.")
    return manifest
