"""The manifest, which pins everything that decides a job's text and its chunks."""

import base64
import json
import math
from dataclasses import asdict, dataclass, field, fields
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.shards import Shard
from batchgen.settings import Recipe
from batchgen.store.folder import MOST_CHUNKS, OutputFolder
from batchgen.store.parts import EARLY_SAMPLES, Totals

FORMAT = 1
FEWEST_CHUNK_SAMPLES = 256
# At `--max-tokens`, a chunk should take one GPU no more than an hour or two.
MOST_CHUNK_TOKENS = 2**24
# With fewer chunks per worker, the last ones would leave the other workers idle for long.
CHUNKS_PER_WORKER = 16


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


@dataclass(frozen=True)
class Manifest:
    """The contents of manifest.json, on which all of a job's workers agree."""

    created: datetime
    model: ModelIdentity
    recipe: Recipe
    shards: list[Shard]
    schema: pa.Schema
    rows_per_part: int
    round: int = 0
    reopening: Reopening = field(default_factory=Reopening)

    @cached_property
    def rows(self) -> int:
        return count_rows(self.shards, self.recipe)

    @property
    def samples(self) -> int:
        return self.rows * self.recipe.n

    @property
    def chunks(self) -> int:
        return -(-self.rows // self.rows_per_part)

    @property
    def early_chunks(self) -> range:
        return range(min(-(-EARLY_SAMPLES // self.first_sample(1)), self.chunks))

    def chunk_rows(self, chunk: int) -> range:
        return range(chunk * self.rows_per_part, min((chunk + 1) * self.rows_per_part, self.rows))

    def first_sample(self, chunk: int) -> int:
        return chunk * self.rows_per_part * self.recipe.n

    def bind(self, folder: OutputFolder) -> OutputFolder:
        """Return `folder` with this manifest's round and reopened chunks."""
        return OutputFolder(folder.root, self.round, frozenset(self.reopening.kept))

    def is_complete(self, folder: OutputFolder) -> bool:
        return self.bind(folder).finished().issuperset(range(self.chunks))

    def to_json(self) -> bytes:
        record = {
            "format": FORMAT,
            "created": self.created.isoformat(),
            "model": asdict(self.model),
            "recipe": asdict(self.recipe),
            "rows_per_part": self.rows_per_part,
            "schema": base64.b64encode(self.schema.serialize()).decode(),
            "shards": [asdict(shard) for shard in self.shards],
            "round": self.round,
            "reopening": asdict(self.reopening),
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
            round=record.get("round", 0),
            reopening=Reopening(**reopening),
        )


def count_rows(shards: list[Shard], recipe: Recipe) -> int:
    rows = sum(shard.rows for shard in shards)
    return min(rows, recipe.max_examples or rows)


def choose_rows_per_part(rows: int, recipe: Recipe, wanted: int | None, workers: int) -> int:
    """Size a chunk at about √(samples), which keeps both the parts and their number small."""
    fewest = -(-rows // MOST_CHUNKS)
    if wanted is not None:
        if wanted < fewest:
            raise Refusal(f"--rows-per-part must be at least {fewest} for {rows:,} rows.")
        return wanted
    samples = max(math.isqrt(rows * recipe.n), FEWEST_CHUNK_SAMPLES)
    samples = min(samples, MOST_CHUNK_TOKENS // min(recipe.max_tokens, recipe.max_model_len))
    chunk_rows = -(-samples // recipe.n)
    if workers > 1:
        chunk_rows = min(chunk_rows, rows // (CHUNKS_PER_WORKER * workers))
    return max(chunk_rows, fewest)


def read_manifest(folder: OutputFolder) -> Manifest | None:
    """Read the latest round's manifest. None if no job has begun in this folder."""
    if not folder.state.exists():
        return None
    folder = OutputFolder(folder.root, folder.latest_round())
    try:
        record = json.loads(folder.manifest.read_bytes())
        if record["format"] > FORMAT or record["recipe"].keys() - {f.name for f in fields(Recipe)}:
            raise Refusal(f"{folder.root} was written by a later batchgen. Upgrade to open it.")
        return Manifest.from_record(record)
    except (FileNotFoundError, ValueError, LookupError, TypeError) as error:
        raise Refusal(
            f"Can't read {folder.manifest}: {error!r}. Restore it, or choose a new --output."
        ) from error


def require_manifest(folder: OutputFolder) -> Manifest:
    manifest = read_manifest(folder)
    if manifest is None:
        raise Refusal(f"No job has begun in {folder.root}. Name the --output folder of a run.")
    return manifest
