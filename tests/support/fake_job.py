"""Real job files and a real worker, around the fake runner."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.inputs.shards import scan
from batchgen.job.worker import Worker, WorkerContext
from batchgen.prompts.requests import RequestBuilder
from batchgen.settings import Recipe, Safeguards
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity
from batchgen.store.resume import join_job
from fake_runner import END, fake_engine


class ByteTokenizer:
    def encode(self, text, **options):
        if text == "untokenizable":
            raise MemoryError("in the tokenizer")
        return list(text.encode())

    def apply_chat_template(self, chat, **options):
        return chat[-1]["content"]


def work(folder, manifest, paths, engine, worker, safeguards):
    request_builder = RequestBuilder(ByteTokenizer(), manifest.recipe, manifest.created, 256)
    Worker(folder, manifest, paths, request_builder, engine, safeguards, worker).run()


class FakeJob:
    def __init__(
        self, root, rows=40, rows_per_part=10, n=1, max_tokens=30, prompts=None, begin=True
    ):
        root.mkdir(exist_ok=True)
        self.paths = [root / "in.parquet"]
        prompts = prompts or [f"prompt {row}" for row in range(rows)]
        pq.write_table(pa.table({"prompt": prompts}), self.paths[0], row_group_size=rows_per_part)
        self.folder = OutputFolder(root / "out")
        recipe = Recipe(
            prompt_column="prompt",
            max_tokens=max_tokens,
            max_model_len=256,
            n=n,
            end_tokens=(END,),
            token_ids=True,
        )
        model = ModelIdentity("fake", None, "", "")
        self.manifest = Manifest(datetime.now(), model, recipe, *scan(self.paths), rows_per_part)
        if begin:
            join_job(self.folder, self.manifest)

    def work(self, should_stop=lambda runner: False, index=0, workers=1, **options):
        """Run one worker in this process, and return its engine."""
        engine, runner = fake_engine(**options)
        worker = WorkerContext(index, workers, should_stop=lambda: should_stop(runner))
        work(
            self.folder,
            join_job(self.folder, self.manifest),
            self.paths,
            engine,
            worker,
            Safeguards(),
        )
        return engine

    def samples(self):
        columns = ["row_index", "sample_index", "prompt", "completion", "completion_token_ids"]
        return pq.read_table(self.folder.root, columns=columns).to_pylist()


def after(steps):
    return lambda runner: len(runner.plans) >= steps
