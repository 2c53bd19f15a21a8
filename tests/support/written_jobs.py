"""Finished jobs whose samples a test dictates, written by the real store with no engine."""

import json
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.engine.request import Sample
from batchgen.inputs.shards import Shard
from batchgen.settings import EDITION, Recipe
from batchgen.store.columns import build_part
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity
from batchgen.store.parts import write_part
from batchgen.store.resume import join_job


def write_job(root, inputs, samples, tools=None, rows_per_part=2, **settings):
    """A sample is a text or a rollout's result, or a tuple of one and its finish reason.

    Returns the output as a table.
    """
    inputs, folder = pa.table(inputs), OutputFolder(root)
    n = len(samples) // len(inputs)
    recipe = Recipe(max_model_len=64, edition=EDITION, chat_template="chat", n=n, **settings)
    model, shards = ModelIdentity(root.name, None, "", ""), [Shard("none", 0, len(inputs), "")]
    manifest = Manifest(datetime.now(), model, recipe, shards, inputs.schema, rows_per_part)
    manifest = join_job(folder, manifest)
    values, reasons = zip(*(s if type(s) is tuple else (s, "stop") for s in samples), strict=True)
    made = [Sample([number], reason) for number, reason in enumerate(reasons)]
    for sample, value in zip(made, values, strict=True):
        sample.error = "it failed" if sample.finish_reason == "error" else None
        sample.result = json.dumps(value) if recipe.rollout and value is not None else None
    for chunk in range(manifest.chunks):
        rows = manifest.chunk_rows(chunk)
        own = inputs.slice(rows.start, len(rows)), rows, made[rows.start * n : rows.stop * n]
        table = build_part(
            *own, recipe, lambda tokens, _: values[tokens[0]], {}, [tools] * len(own[2])
        )
        with folder.part(chunk).open("wb") as file:
            write_part(file, table, n, manifest.identity, chunk, recipe.column)
    return pq.read_table(root)
