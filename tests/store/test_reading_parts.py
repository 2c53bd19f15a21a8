"""Whatever `run` can write, `verify` and `retry` can read, and in no more memory."""

import random
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.engine.request import Sample
from batchgen.inputs.shards import Shard
from batchgen.settings import Recipe
from batchgen.store import parts
from batchgen.store.columns import build_part
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity
from batchgen.store.resume import join_job
from command import invoke, run_arguments


def test_cells_that_are_not_valid_in_a_kept_column_do_not_make_a_part_damaged(tiny, tmp_path):
    latin = pa.array([b"caf\xe9", b"tea"]).view(pa.string())
    columns = {
        "prompt": latin,
        "nested": pa.ListArray.from_arrays([0, 1, 2], latin),
        "when": pa.array([2**62, 0]).view(pa.timestamp("ms")),
        "clock": pa.array([2**62, 0]).view(pa.time64("us")),
    }
    pq.write_table(pa.table(columns), source := tmp_path / "in.parquet")
    arguments = run_arguments(tiny, source, tmp_path / "out", "--max-tokens=1", "--n=2")
    invoke(*arguments)
    invoke("verify", tmp_path / "out")
    assert "reopened: 2" in invoke("retry", tmp_path / "out").stdout
    invoke(*arguments)
    invoke("verify", tmp_path / "out")


@pytest.mark.parametrize("short_rows", [0, 3])
def test_a_document_that_repeats_for_each_sample_is_read_in_bounded_batches(
    tmp_path, monkeypatch, short_rows
):
    """Decoded at once, the column would take 100 MB."""
    monkeypatch.setattr(parts, "BATCH_BYTES", 2**21)
    document, n = random.Random(0).randbytes(100_000).hex(), 500
    inputs = pa.table({"text": ["short"] * short_rows + [document]})
    recipe = Recipe(prompt_column="text", max_tokens=1, max_model_len=9, n=n)
    model, shards = ModelIdentity("none", None, "", ""), [Shard("none", 0, len(inputs), "")]
    folder = OutputFolder(tmp_path)
    manifest = join_job(folder, Manifest(datetime.now(), model, recipe, shards, inputs.schema, 9))
    samples = [Sample([1], "stop")] * manifest.samples
    table = build_part(inputs, range(len(inputs)), samples, recipe, lambda *_: "", {})
    with folder.part(0).open("wb") as file:
        parts.write_part(file, table, n, manifest.identity, 0)

    before, peak, texts = pa.total_allocated_bytes(), 0, 0
    for batch in parts.iter_part(folder.part(0), ["sample_index", "text"], manifest.identity):
        peak = max(peak, pa.total_allocated_bytes() - before)
        assert batch.schema.names == ["sample_index", "text"]
        texts += batch["text"].to_pylist().count(document)
    assert texts == n and peak < 20e6
    invoke("verify", tmp_path)
