"""The requests that a benchmark runs: a user's rows, or random tokens."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchgen.config import TextSettings
from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import StopRules
from batchgen.errors import Refusal
from batchgen.job import shards
from batchgen.job.chats import BadPrompt
from batchgen.job.manifest import count_rows
from batchgen.job.prompts import Prompter
from batchgen.job.reader import RowReader
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.recipe import resolve_recipe, resolve_sampling, stop_rules


class Workload(NamedTuple):
    requests: list[Request]
    context: int
    stops: StopRules


def read_workload(inputs: tuple[str, ...], text: TextSettings, target: Checkpoint) -> Workload:
    """Rows that can't be generated are left out."""
    paths = shards.find_files(inputs, Path("/no output"))
    found, schema = shards.scan(paths)
    recipe = resolve_recipe(text, target, schema)
    prompter = Prompter(target.tokenizer, recipe, datetime.now(), target.vocab)
    table, requests = RowReader(paths, found, schema).read(range(count_rows(found, recipe))), []
    problem = None
    for row, cell in enumerate(table[recipe.prompt_column]):
        try:
            prompter.check_length(prompt := prompter.encode(cell))
            requests += [prompter.request(row, n, prompt, Sample()) for n in range(recipe.n)]
        except BadPrompt as error:
            problem = error
    if not requests:
        raise Refusal(f"None of the first {len(table):,} rows can be generated: {problem}.")
    return Workload(requests, recipe.max_model_len, stop_rules(recipe, target))


def random_workload(length: int, rows: int, text: TextSettings, target: Checkpoint) -> Workload:
    """Each completion runs to the limit."""
    context, (limit, reason) = length + text.max_tokens, context_limit(target.config)
    if context > limit:
        raise Refusal(f"--input-len plus --max-tokens can be at most {limit}: {reason}.")
    random, sampling = np.random.default_rng(0), resolve_sampling(text, target)
    prompts = random.integers(0, target.vocab, (rows, length), np.int32)
    requests = [Request(i, 0, p, text.max_tokens, sampling, key=i) for i, p in enumerate(prompts)]
    return Workload(requests, context, StopRules((), (), str))
