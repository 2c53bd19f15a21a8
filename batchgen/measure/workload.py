"""The requests that a benchmark runs: a user's rows, or random tokens."""

from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from batchgen.device.sampler import SamplingRules
from batchgen.engine.request import Request, Sample
from batchgen.engine.stops import NO_STOPS, StopRules
from batchgen.errors import Refusal
from batchgen.inputs.shards import RowReader
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.runtime.prepare import open_input
from batchgen.runtime.recipe import resolve_recipe, resolve_sampling, sampling_rules, stop_rules
from batchgen.settings import TextSettings
from batchgen.store.folder import STAGING
from batchgen.store.manifest import count_rows


class Workload(NamedTuple):
    requests: list[Request]
    context: int
    stops: StopRules
    rules: SamplingRules


def read_workload(inputs: tuple[str, ...], text: TextSettings, target: Checkpoint) -> Workload:
    """Rows that can't be generated are left out."""
    with TemporaryDirectory() as temporary:
        found = open_input(inputs, text, lambda: target, Path(temporary, STAGING))
        recipe = resolve_recipe(text, target, found.schema)
        table = RowReader(*found).read(range(count_rows(found.shards, recipe)))
    request_builder = RequestBuilder(target.tokenizer, recipe, datetime.now(), target.vocab)
    requests, problem = [], None
    for row, cells in enumerate(request_builder.rows(table)):
        try:
            prompt = request_builder.prompt(cells)
            requests += [request_builder.request(row, n, prompt, Sample()) for n in range(recipe.n)]
        except BadPrompt as error:
            problem = error
    if not requests:
        raise Refusal(f"None of the first {len(table):,} rows can be generated: {problem}.")
    stops, rules = stop_rules(recipe, target), sampling_rules(recipe, target)
    return Workload(requests, recipe.max_model_len, stops, rules)


def random_workload(length: int, rows: int, text: TextSettings, target: Checkpoint) -> Workload:
    """Each completion runs to the limit."""
    context, (limit, reason) = length + text.max_tokens, context_limit(target.config)
    if context > limit:
        raise Refusal(f"--input-len plus --max-tokens can be at most {limit}: {reason}.")
    random, sampling = np.random.default_rng(0), resolve_sampling(text, target)
    prompts = random.integers(0, target.vocab, (rows, length), np.int32)
    requests = [Request(i, 0, p, text.max_tokens, sampling, key=i) for i, p in enumerate(prompts)]
    return Workload(requests, context, NO_STOPS, SamplingRules())
