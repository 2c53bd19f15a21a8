"""A worker's model on its device. It outlives a job in a process that `batchgen.load` keeps."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from batchgen.cluster.gpus import warn_if_shared
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.follower import start_ranks
from batchgen.distributed.orders import Allocate
from batchgen.drafters.base import DraftCheckpoint
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.process.followers import Loss
from batchgen.runtime.builder import DeviceEngine, allocate, build_engine, load_models
from batchgen.runtime.fit import USUAL_PROMPT
from batchgen.runtime.recipe import stop_rules
from batchgen.settings import Recipe, SpeedSettings
from batchgen.store.manifest import Manifest


class LoadedModel:
    """`stack` ends the other ranks. The KV cache and the graphs are kept while they suit a job."""

    def __init__(
        self,
        stack: ExitStack,
        target: Checkpoint,
        drafters: list[DraftCheckpoint],
        manifest: Manifest,
        speed: SpeedSettings,
        on_loss: Callable[[Loss], None],
    ) -> None:
        self.backend = stack.enter_context(start_ranks(speed, on_loss))
        stack.enter_context(warn_if_shared(self.backend.uuid, os.environ))
        self._models = load_models(target, drafters, self.backend, manifest.recipe)
        self._target, self._identity = target, _identity(manifest, speed)
        self._engine: DeviceEngine | None = None
        self._built_for: object = None

    def engine(
        self, manifest: Manifest, speed: SpeedSettings, rules: SamplingRules
    ) -> DeviceEngine:
        """An engine with no requests and no statistics."""
        if _identity(manifest, speed) != self._identity:
            raise Refusal(
                "This job's model, precision or speed settings are not those that were loaded. "
                "Give them to another batchgen.load()."
            )
        recipe, context = manifest.recipe, manifest.recipe.max_model_len
        stops, wanted = stop_rules(recipe, self._target), _sampler_settings(recipe, rules)
        if self._engine is not None and self._engine.idle and wanted == self._built_for:
            self._engine = DeviceEngine(self._engine.runner, self._engine.capacity, stops)
            return self._engine
        self._free_cache()
        length = min(USUAL_PROMPT + recipe.max_tokens / 2, context)
        self._engine = build_engine(self._models, speed, context, rules, stops, length=length)
        self._built_for = wanted
        return self._engine

    def _free_cache(self) -> None:
        """The next engine sizes its own by the memory that is free."""
        if self._engine is not None:
            order = Allocate(replace(self._engine.capacity, slots=1, snapshots=0), 1, None)
            self._engine = None
            gc.collect()
            self._models.target.ranks.send(order)
            allocate(self._models.target, self._models.caches[1:], order)


def _identity(manifest: Manifest, speed: SpeedSettings) -> object:
    model, recipe = manifest.model, manifest.recipe
    precision = (recipe.edition, recipe.quantization, recipe.kv_cache_dtype)
    return model.weights, model.tokenizer, precision, replace(speed, rows_per_part=None)


def _sampler_settings(recipe: Recipe, rules: SamplingRules) -> object:
    grammar = rules.grammar and (recipe.json_schema, recipe.regex, recipe.choice)
    return replace(rules, grammar=None), grammar, recipe.reasoning_tags, recipe.max_model_len
