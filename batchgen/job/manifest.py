"""The manifest, which pins everything that decides a job's text and its chunks."""

import base64
import json
import math
import shutil
import uuid
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from batchgen.config import Recipe
from batchgen.errors import Refusal
from batchgen.job.folder import MOST_CHUNKS, STATE, OutputFolder, sync, sync_folder
from batchgen.job.shards import Shard, changed_input
from batchgen.job.totals import EARLY_SAMPLES

FORMAT = 1
FEWEST_CHUNK_SAMPLES = 256
# At `--max-tokens`, a chunk should take one GPU no more than an hour or two.
MOST_CHUNK_TOKENS = 2**24
# With fewer, the last chunks would leave the other workers idle for long.
CHUNKS_A_WORKER = 16


@dataclass(frozen=True)
class ModelIdentity:
    name: str
    commit: str | None
    weights: str  # fingerprints, so a model may move
    tokenizer: str

    def __str__(self) -> str:
        return f"{self.name} at {self.commit}" if self.commit else self.name


@dataclass(frozen=True)
class Manifest:
    created: datetime
    model: ModelIdentity
    recipe: Recipe
    shards: list[Shard]
    schema: pa.Schema
    rows_per_part: int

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

    def is_complete(self, folder: OutputFolder) -> bool:
        return folder.parts().issuperset(range(self.chunks))

    def to_json(self) -> bytes:
        record = {
            "format": FORMAT,
            "created": self.created.isoformat(),
            "model": asdict(self.model),
            "recipe": asdict(self.recipe),
            "rows_per_part": self.rows_per_part,
            "schema": base64.b64encode(self.schema.serialize()).decode(),
            "shards": [asdict(shard) for shard in self.shards],
        }
        return json.dumps(record, indent=1).encode()

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        recipe: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in record["recipe"].items()
        }
        return cls(
            created=datetime.fromisoformat(record["created"]),
            model=ModelIdentity(**record["model"]),
            recipe=Recipe(**recipe),
            shards=[Shard(**shard) for shard in record["shards"]],
            schema=pa.ipc.read_schema(pa.py_buffer(base64.b64decode(record["schema"]))),
            rows_per_part=record["rows_per_part"],
        )


def count_rows(shards: list[Shard], recipe: Recipe) -> int:
    rows = sum(shard.rows for shard in shards)
    return min(rows, recipe.max_examples or rows)


def choose_rows_per_part(rows: int, recipe: Recipe, wanted: int | None, workers: int) -> int:
    """About the square root of the samples, which keeps both the parts and their number small."""
    fewest = -(-rows // MOST_CHUNKS)
    if wanted is not None:
        if wanted < fewest:
            raise Refusal(f"--rows-per-part must be at least {fewest} for {rows:,} rows.")
        return wanted
    samples = max(math.isqrt(rows * recipe.n), FEWEST_CHUNK_SAMPLES)
    samples = min(samples, MOST_CHUNK_TOKENS // min(recipe.max_tokens, recipe.max_model_len))
    chunk_rows = -(-samples // recipe.n)
    if workers > 1:
        chunk_rows = min(chunk_rows, rows // (CHUNKS_A_WORKER * workers))
    return max(chunk_rows, fewest)


def read_manifest(folder: OutputFolder) -> Manifest | None:
    """None if no job has begun in this folder."""
    if not folder.state.exists():
        return None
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


def check_new_output(folder: OutputFolder) -> None:
    """Other files would be read as part of the dataset, or be taken for finished parts."""
    if not folder.root.exists():
        return
    if not folder.root.is_dir():
        raise Refusal(f"--output {folder.root} is a file. Name a folder.")
    visible = sorted(p.name for p in folder.root.iterdir() if not p.name.startswith((".", "_")))
    if visible and not folder.state.exists():
        raise Refusal(
            f"--output {folder.root} holds other files, such as {visible[0]}. "
            "Name a new or empty folder."
        )


def join_job(folder: OutputFolder, wanted: Manifest) -> Manifest:
    """Begin the job unless it has begun, and return the manifest that all its workers share."""
    if not folder.state.exists():
        _create(folder, wanted)
    stored = read_manifest(folder)
    assert stored is not None
    check_same_job(folder, stored, wanted)
    return stored


def _create(folder: OutputFolder, wanted: Manifest) -> None:
    """Of several workers that do this at once, the first to rename wins."""
    draft = OutputFolder(folder.root, f"{STATE}-{uuid.uuid4().hex}")
    try:
        draft.work.mkdir(parents=True)
        draft.workers.mkdir()
        with draft.manifest.open("xb") as file:
            file.write(wanted.to_json())
            sync(file)
        sync_folder(draft.state)
        draft.state.rename(folder.state)
    except OSError:
        if not folder.state.exists():
            raise
    finally:
        shutil.rmtree(draft.state, ignore_errors=True)


def check_same_job(folder: OutputFolder, stored: Manifest, wanted: Manifest) -> None:
    if [s.fingerprint for s in stored.shards] != [s.fingerprint for s in wanted.shards]:
        raise changed_input("another worker began it with other files")
    differences = []
    if stored.model.weights != wanted.model.weights:
        differences.append(
            f"--model was {stored.model}; {wanted.model} has other weights or config"
        )
    if stored.model.tokenizer != wanted.model.tokenizer:
        differences.append(
            f"the tokenizer of {wanted.model} is not the one that the job began with"
        )
    then, now = asdict(stored.recipe), asdict(wanted.recipe)
    differences += [_describe(k, then[k], now[k]) for k in then if then[k] != now[k]]
    if differences:
        raise Refusal(
            f"{folder.root} was begun with other settings:\n"
            + "".join(f"  {difference}\n" for difference in differences)
            + "Use the earlier settings to resume, or choose a new --output."
        )


def _describe(setting: str, then: Any, now: Any) -> str:
    if setting == "chat_template":
        if then and now:
            return "the model's chat template has changed"
        was, it_is = ("in use", "off") if then else ("off", "in use")
        return f"the chat template was {was} and is now {it_is} (see --no-chat-template)"

    def show(value: Any) -> str:
        return "not set" if value in (None, ()) else json.dumps(value, ensure_ascii=False)

    name = "the list of end tokens" if setting == "end_tokens" else "--" + setting.replace("_", "-")
    return f"{name} was {show(then)} and is now {show(now)}"
