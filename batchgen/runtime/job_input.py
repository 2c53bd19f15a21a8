"""Opens a job's input as Parquet shards: filtered, with its draws, split, and with its variants."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs import columns, shards
from batchgen.inputs.draws import Draws, Pool, named_files
from batchgen.inputs.json_values import COMPANION
from batchgen.inputs.listing import Listing
from batchgen.inputs.rewrites import EMPTY_ROWS, Filter, Input, Variants, empty_rows
from batchgen.inputs.sources import NoRows, Splitter, find_shards
from batchgen.inputs.sql import Condition
from batchgen.inputs.staging import stage
from batchgen.inputs.widening import widening
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.documents import text_tokenizer
from batchgen.prompts.variants import read_variants
from batchgen.runtime.model_settings import identify_tokenizer
from batchgen.runtime.prompt_settings import check_exclusive, most_rows, resolve_prompt
from batchgen.settings import EDITION, Job, TextSettings
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.manifest import Manifest, read_manifest
from batchgen.store.resume import recipe_differences

__all__ = ["Input", "input_schema", "is_listed", "open_input"]

Files = list[tuple[Path, shards.Partition]]
NEED_AN_INPUT = ("where", "split_tokens", "input_dataset_config", "input_dataset_split")


def open_input(
    patterns: Sequence[str],
    text: TextSettings,
    open_model: Callable[[], Checkpoint],
    staging: Path,
    output: Path | None = None,
    stored: Manifest | None = None,
    check_sources: bool = True,
) -> Input:
    """The input as Parquet. What must be converted or split for that goes into `staging`.

    Without `check_sources`, a begun job takes its shards from the listing, if that still holds.
    """
    listing = Listing(staging, patterns, text)
    if not check_sources and stored and (paths := listing.read(stored.shards)):
        return Input(paths, stored.shards, stored.schema)
    edition = stored.recipe.edition if stored else EDITION
    try:
        if stored is not None:
            _check_same_rewrites(text, stored)
        files = _stage(patterns, text, open_model, staging, output, edition)
        found = _describe(files, stored, edition, text)
    except Refusal:
        listing.withdraw()
        raise
    listing.write(found.paths, found.shards)
    return found


def is_listed(job: Job) -> bool:
    """Whether the last check of the sources found the job's own shards, and it can't be growing.

    Then one worker's check is enough for all. The others ask again before they begin.
    """
    folder = OutputFolder(job.output)
    if (stored := read_manifest(folder)) is None:
        return False
    paths = Listing(folder.staging, job.inputs, job.text).read(stored.shards)
    return paths is not None and not stored.is_complete(folder)


def input_schema(text: TextSettings, source: pa.Schema | None) -> pa.Schema:
    """The columns that a job would have, given its source's, or None for `--rows`.

    It reads no row of the source and no model, and refuses all that can be refused without those.
    """
    _check_source(text, has_input=source is not None)
    source = EMPTY_ROWS if source is None else source
    if text.where is not None:
        Condition(text.where, source, "--where")
    with TemporaryDirectory() as temporary:
        return _final_schema(text, source, _pools(text, Path(temporary, STAGING)))


def _check_source(text: TextSettings, has_input: bool) -> None:
    if has_input == bool(text.rows):
        raise Refusal("Give either --input or --rows. --max-examples takes an input's first rows.")
    check_exclusive(text, *(("rows", name) for name in NEED_AN_INPUT))


def _pools(text: TextSettings, staging: Path) -> list[Pool]:
    return [Pool(name, path, staging) for name, path in named_files(text.draw).items()]


def _final_schema(text: TextSettings, schema: pa.Schema, pools: list[Pool]) -> pa.Schema:
    added = [("--draw", pool.field) for pool in pools]
    added += [
        ("--draw", pa.field(p.name + COMPANION, pa.string())) for p in pools if p.has_companion
    ]
    if text.split_tokens:
        added += [("--split-tokens", pa.field(name, pa.int32())) for name in columns.PIECE_COLUMNS]
    if text.prompt_variants:
        added += [("--prompt-variants", pa.field(_variant_column(text, schema), pa.string()))]
    for flag, field in added:
        if field.name in schema.names:
            advice = " Give --output-column, for a prefix." * (field.name == columns.VARIANT)
            raise Refusal(f"{flag} adds the column {field.name}, which the input has.{advice}")
        schema = schema.append(field)
    document = resolve_prompt(text, schema)["document_column"]
    if text.split_tokens:
        schema = schema.set(schema.get_field_index(document), pa.field(document, pa.large_string()))
    return widening([], EDITION)(pa.schema([]), schema)  # which puts the companions last


def _variant_column(text: TextSettings, schema: pa.Schema) -> str:
    """An earlier stage may have taken the plain name."""
    is_taken = columns.VARIANT in schema.names and text.output_column
    return f"{text.output_column}_{columns.VARIANT}" if is_taken else columns.VARIANT


def _stage(
    patterns: Sequence[str],
    text: TextSettings,
    open_model: Callable[[], Checkpoint],
    staging: Path,
    output: Path | None,
    edition: int,
) -> Files:
    _check_source(text, has_input=bool(patterns))
    # No later step loses a row, so each needs at most this many of them.
    most = min(filter(None, (text.rows, text.max_examples)), default=None)
    if text.rows:
        files = stage([empty_rows()], staging, most)
    elif text.where is None:
        files = find_shards(patterns, text, staging, output, edition)
    else:
        files = _filtered(patterns, text, staging, output, edition)
    if not (text.draw or text.split_tokens or text.prompt_variants):
        return files

    found, pools = _scan(files, edition), _pools(text, staging)
    final = _final_schema(text, found.schema, pools)
    if pools:
        files = Draws(pools, text, found.schema).apply(found, staging, edition, most)
    if text.split_tokens:
        found, model = _scan(files, edition) if pools else found, open_model()
        column = resolve_prompt(text, final)["document_column"]
        tokenizer = (text_tokenizer(model.tokenizer, edition), identify_tokenizer(model))
        splitter = Splitter(*tokenizer, column, text.split_tokens, found.schema, edition, staging)
        files = stage(list(map(splitter.source, found.paths, found.shards)), staging, most)
    if text.prompt_variants:
        found = _scan(files, edition) if pools or text.split_tokens else found
        names = list(read_variants(text.prompt_variants))
        variants = Variants(_variant_column(text, found.schema), names)
        files = variants.apply(found, staging, edition, most_rows(text))
    return files


def _filtered(
    patterns: Sequence[str], text: TextSettings, staging: Path, output: Path | None, edition: int
) -> Files:
    """Under `--max-examples`, the sources are converted only until enough rows have matched."""
    sql, wanted, limit = str(text.where), text.max_examples, text.max_examples
    while True:
        sources = find_shards(patterns, replace(text, max_examples=limit), staging, output, edition)
        found = _scan(sources, edition)
        step = Filter(Condition(sql, found.schema, "--where"))
        _final_schema(text, found.schema, _pools(text, staging))  # This refuses before a long pass.
        files = step.apply(found, staging, edition, wanted)
        read = sum(shard.rows for shard in found.shards)
        matched = sum(shards.open_shard(path)[1].rows for path, _ in files)
        if not (wanted and limit) or matched >= wanted or read < limit:
            break
        limit = 2 * read
    if not matched:
        raise NoRows(f"None of the input's {read:,} rows passes --where {sql}")
    return files


def _check_same_rewrites(text: TextSettings, stored: Manifest) -> None:
    """These settings would give other shards, which must not be blamed on the input's files."""
    then, had_rows = stored.recipe, columns.PLACEHOLDER in stored.schema.names
    variants = text.prompt_variants and json.dumps(read_variants(text.prompt_variants))
    seed = text.seed if text.draw else then.seed
    now = replace(then, where=text.where, prompt_variants=variants, seed=seed)
    differences = recipe_differences(then, now)
    if had_rows != bool(text.rows):
        differences.append("it had --rows" if had_rows else "it had an --input")
    elif had_rows and (most_rows(text) or 0) < stored.rows:
        differences.append(f"it has {stored.rows:,} rows, and --rows can only be raised")
    if differences:
        raise Refusal(
            f"This job was begun with other settings: {differences[0]}. Use the earlier settings "
            "to resume, or choose a new --output."
        )


def _scan(files: Files, edition: int) -> Input:
    paths = [path for path, _ in files]
    return Input(paths, *shards.scan(paths, [partition for _, partition in files], edition))


def _describe(files: Files, stored: Manifest | None, edition: int, text: TextSettings) -> Input:
    paths = [path for path, _ in files]
    if stored is not None:
        try:
            shards.check_unchanged(paths, stored.shards)
        except Refusal as refusal:
            if not text.draw:
                raise
            raise Refusal(f"{refusal} The files of --draw are part of the input.") from refusal
        if len(paths) == len(stored.shards):
            return Input(paths, stored.shards, stored.schema)
    return _scan(files, edition)
