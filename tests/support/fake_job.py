"""Real job files and a real worker, around the fake runner."""

import json
import shutil
import time
from datetime import datetime
from types import MappingProxyType

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.inputs.shards import pin_content, scan
from batchgen.job.worker import Worker, WorkerContext
from batchgen.prompts.requests import RequestBuilder
from batchgen.settings import Recipe, Safeguards
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity, read_manifest
from batchgen.store.resume import join_job
from fake_runner import END, fake_engine


class ByteTokenizer:
    added_tokens_decoder = MappingProxyType({})

    def encode(self, text, **options):
        if text == "untokenizable":
            raise MemoryError("in the tokenizer")
        if text == "endless":
            time.sleep(1000)
        return list(text.encode())

    def apply_chat_template(self, chat, **options):
        return chat[-1]["content"]


def work(folder, manifest, paths, engine, worker, safeguards):
    request_builder = RequestBuilder(ByteTokenizer(), manifest.recipe, manifest.created, 256)
    Worker(folder, manifest, paths, request_builder, engine, safeguards, worker).run()


def write_plainly(path, prompts, group_rows):
    """Other prompts of the same lengths give the same size and the same footer."""
    options = {"compression": "none", "write_statistics": False, "use_dictionary": False}
    pq.write_table(pa.table({"prompt": prompts}), path, group_rows, **options)


class FakeJob:
    def __init__(
        self, root, rows=40, rows_per_part=10, n=1, max_tokens=30, prompts=None, begin=True
    ):
        root.mkdir(exist_ok=True)
        self.paths = [root / "in.parquet"]
        prompts = prompts or [f"prompt {row}" for row in range(rows)]
        write_plainly(self.paths[0], prompts, rows_per_part)
        self.output = OutputFolder(root / "out")
        recipe = Recipe(
            prompt_column="prompt",
            max_tokens=max_tokens,
            max_model_len=256,
            n=n,
            end_tokens=(END,),
            token_ids=True,
        )
        model = ModelIdentity("fake", None, "", "")
        shards, schema = scan(self.paths)
        shards = pin_content(self.paths, shards, len(prompts))
        self.manifest = Manifest(datetime.now(), model, recipe, shards, schema, rows_per_part)
        if begin:
            join_job(self.output, self.manifest)

    @property
    def folder(self):
        """The output as its latest round sees it."""
        stored = read_manifest(self.output)
        return stored.bind(self.output) if stored else self.output

    def work(self, *arguments, **options):
        """Run one worker in this process, and return its engine."""
        return self.work_on(join_job(self.output, self.manifest), *arguments, **options)

    def work_on(self, manifest, should_stop=lambda runner: False, index=0, workers=1, **options):
        engine, runner = fake_engine(**options)
        worker = WorkerContext(index, workers, should_stop=lambda: should_stop(runner))
        work(self.output, manifest, self.paths, engine, worker, Safeguards())
        return engine

    def samples(self):
        columns = ["row_index", "sample_index", "prompt", "completion", "completion_token_ids"]
        return pq.read_table(self.output.root, columns=columns).to_pylist()


def as_first_release(job):
    """Give a job that has just begun the manifest and the folders of the first release."""
    folder = job.folder
    record = json.loads(folder.manifest.read_text())
    del record["identity"], record["later_segments"]
    for shard in record["shards"]:
        del shard["checksums"], shard["ctime_ns"]
    folder.manifest.write_text(json.dumps(record))
    shutil.rmtree(folder.round_folder)
    (folder.state / "round-0/work").mkdir(parents=True)


def after(steps):
    return lambda runner: len(runner.plans) >= steps
