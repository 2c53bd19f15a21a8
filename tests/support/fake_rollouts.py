"""A job with a rollout: real files, worker and function processes, around the fake runner."""

from dataclasses import replace

import pyarrow.parquet as pq

from batchgen.job.worker import WorkerContext
from batchgen.prompts.requests import RequestBuilder
from batchgen.rollouts.pool import Pool, read_result_schema
from batchgen.rollouts.wire import Source
from batchgen.rollouts.worker import RolloutWorker
from batchgen.settings import Safeguards
from batchgen.store.resume import join_job
from fake_job import ByteTokenizer, FakeJob
from fake_runner import decode, fake_engine

HEADER = """\
import asyncio, os, re, signal, sys, time
from typing import TypedDict
import batchgen
"""


class LetterTokenizer(ByteTokenizer):
    """It reads the fake runner's text as the tokens that wrote it."""

    def encode(self, text, **options):
        return [byte - 96 if 96 < byte < 123 else byte for byte in text.encode()]

    def decode(self, tokens, **options):
        return decode(tokens)


class RolloutJob(FakeJob):
    """`code` defines `roll`."""

    def __init__(self, root, code, **options):
        super().__init__(root, begin=False, **options)
        self.source = Source(str(root / "roll.py"), HEADER + code, "roll")
        schema = read_result_schema(self.source)
        recipe = replace(self.manifest.recipe, prompt_column=None, token_ids=False)
        recipe = replace(recipe, rollout="roll", result_schema=schema)
        self.manifest = replace(self.manifest, recipe=recipe)
        join_job(self.output, self.manifest)

    def work(
        self, should_stop=lambda runner: False, timeout=120, processes=1, context=None, **options
    ):
        manifest, (engine, runner) = join_job(self.output, self.manifest), fake_engine(**options)
        builder = RequestBuilder(LetterTokenizer(), manifest.recipe, manifest.created, 256)
        context = replace(context or WorkerContext(), should_stop=lambda: should_stop(runner))
        arguments = (self.output, manifest, self.paths, builder, engine, Safeguards(), context)
        RolloutWorker(*arguments, pool=Pool(self.source, timeout, processes)).run()
        return engine

    def samples(self, *columns):
        return pq.read_table(self.output.root, columns=list(columns) or None).to_pylist()
