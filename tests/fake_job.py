"""Real job files and a real worker, around the fake runner."""

from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq

from batchgen.config import Recipe
from batchgen.job.folder import OutputFolder
from batchgen.job.manifest import Manifest, ModelIdentity, join_job
from batchgen.job.prompts import Prompter
from batchgen.job.shards import scan
from batchgen.job.worker import Worker
from fake_runner import END, fake_engine


class ByteTokenizer:
    def encode(self, text, **options):
        return list(text.encode())


class FakeJob:
    def __init__(self, root, rows=40, rows_per_part=10, n=1, max_tokens=30):
        root.mkdir(exist_ok=True)
        self.paths = [root / "in.parquet"]
        prompts = pa.table({"prompt": [f"prompt {row}" for row in range(rows)]})
        pq.write_table(prompts, self.paths[0], row_group_size=rows_per_part)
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
        wanted = Manifest(datetime.now(), model, recipe, *scan(self.paths), rows_per_part)
        self.manifest = join_job(self.folder, wanted)

    def work(self, should_stop=lambda runner: False, **options):
        """Run one worker, and return its engine."""
        engine, runner = fake_engine(**options)
        prompter = Prompter(ByteTokenizer(), self.manifest.recipe, self.manifest.created, 256)
        worker = Worker(self.folder, self.manifest, self.paths, prompter, engine)
        worker.run(lambda: should_stop(runner))
        return engine

    def samples(self):
        columns = ["row_index", "sample_index", "prompt", "completion", "completion_token_ids"]
        return pq.read_table(self.folder.root, columns=columns).to_pylist()


def after(steps):
    return lambda runner: len(runner.plans) >= steps
