"""Compare speculation settings on the same rows, each from a cold drafter.

    python benchmarks/speculation.py chat.parquet --setting speculate=auto

The first side is always speculate=off. All sides share one copy of the weights and take turns of
a fraction of a second, so that a machine whose speed drifts slows them alike. With --prefilled the
prompts are in the prefix cache from the start, so that only decoding is timed.
"""

import copy
import json
import time
from collections import deque
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import click

from batchgen.device.backend import Backend, choose_backend
from batchgen.drafters.head import Head, HeadSource
from batchgen.drafters.registry import open_drafters
from batchgen.engine.plan import Plan
from batchgen.measure.bench import Workload, read_workload
from batchgen.measure.limit import wait_for
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.families import FUSED_ONLY
from batchgen.model.paged import PagedModel
from batchgen.runtime.builder import Models, build_engine, load_models
from batchgen.settings import FULL_PRECISION, SpeedSettings, TextSettings

TURN_SECONDS = 0.3
RANDOM = "random:"


class DraftLoader(NamedTuple):
    """Loads a drafter for a target that the sides share."""

    target: PagedModel
    backend: Backend
    name: str

    def model(self, checkpoint: Checkpoint) -> PagedModel:
        checkpoint.dummy = self.name.startswith(RANDOM)
        return load_models(checkpoint, (), self.backend).target

    def head(self, source: HeadSource) -> Head:
        return source.load(self.target, FULL_PRECISION)


class Side:
    def __init__(self, models: Models, speed: SpeedSettings, workload: Workload) -> None:
        # The sides share the weights, and each has its own caches.
        for shared in models.caches:
            shared.layers = [copy.copy(layer) for layer in shared.layers]
        self.engine = build_engine(models, speed, workload.context, workload.rules, workload.stops)
        self._caches = [(shared, dict(vars(shared))) for shared in models.caches]
        self.pages, self.progress_before = models.target.cache.pages, 0
        self.requests = copy.deepcopy(workload.requests)
        self.seconds = self.prompt_seconds = 0.0
        self._waiting, self._device = deque(self.requests), models.target.device
        self._prompt_tokens, self._decoding = 0, False  # the second is of the latest step
        launch = self.engine.runner.launch

        def watched_launch(plan: Plan) -> None:
            self._prompt_tokens += int(plan.feed[plan.feed > 1].sum())
            self._decoding = bool((plan.feed == 1).any())
            launch(plan)

        self.engine.runner.launch = watched_launch  # type: ignore[method-assign]

    @property
    def done(self) -> bool:
        return self.engine.idle and not self._waiting

    @property
    def progress(self) -> int:
        return self._prompt_tokens + self.engine.counts.tokens - self.progress_before

    def use_own_caches(self) -> None:
        for shared, own in self._caches:
            vars(shared).update(own)

    def take_turn(self) -> None:
        self.use_own_caches()
        started = now = time.perf_counter()
        while now - started < TURN_SECONDS and not self.done:
            while self._waiting and self.engine.has_room:
                self.engine.add(self._waiting.popleft())
            self.engine.step()
            before, now = now, time.perf_counter()
            self.prompt_seconds += 0 if self._decoding else now - before
        wait_for(self._device)
        self.seconds += time.perf_counter() - started

    def figures(self, plain: "Side") -> dict[str, Any]:
        tokens, plain_tokens = (
            sum(len(r.sample.tokens) for r in s.requests) for s in (self, plain)
        )
        decoding, plain_decoding = (s.seconds - s.prompt_seconds for s in (self, plain))
        pairs = zip(self.requests, plain.requests, strict=True)
        summary = self.engine.draft_stats.summary() or {}
        return {
            "tokens_per_s": tokens / self.seconds,
            "ratio": tokens / self.seconds * plain.seconds / plain_tokens,
            "decoding_ratio": tokens / decoding * plain_decoding / plain_tokens,
            "different_samples": sum(a.sample.tokens != b.sample.tokens for a, b in pairs),
            **{key: summary.get(key) for key in ("tokens_per_step", "estimated_gain")},
            "drafting_share": self.engine.drafting_seconds / self.seconds,
            "by_position": [list(counts.values()) for counts in summary.get("by_position", ())],
            "drafts": {k: list(v.values()) for k, v in summary.get("by_drafter", {}).items()},
        }


def prefill(first: Side, *others: Side) -> None:
    """Read the prompts once, on a side that learns nothing from it, and copy its prefix cache."""
    first.use_own_caches()
    for request in first.requests:
        first.engine.add(replace(copy.deepcopy(request), max_tokens=1))
    while not first.engine.idle:
        first.engine.step()
    first.progress_before = first.progress
    for side in others:
        side.engine._scheduler.tables = copy.deepcopy(first.engine._scheduler.tables)
        for ours, theirs in zip(side.pages, first.pages, strict=True):
            written = theirs.any((1, 2, 3))
            ours[written] = theirs[written]


def race(sides: list[Side]) -> None:
    while going := [side for side in sides if not side.done]:
        min(going, key=lambda side: side.progress).take_turn()


def parse(setting: str, base: SpeedSettings) -> SpeedSettings:
    pairs = (item.split("=") for item in setting.split(","))
    values: dict[str, Any] = {key: int(text) if text.isdigit() else text for key, text in pairs}
    return replace(base, **values)


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--rows", default=128, show_default=True)
@click.option("--max-tokens", default=128, show_default=True)
@click.option("--temperature", default=0.0, show_default=True)
@click.option("--dtype", default="float32", show_default=True)
@click.option("--max-num-seqs", type=int)
@click.option("--n", default=1, help="Samples of each row.")
@click.option("--ignore-eos", is_flag=True)
@click.option("--prefilled", is_flag=True, help="Not for drafters that have a cache.")
@click.option(
    "--setting",
    "settings",
    multiple=True,
    default=["speculate=auto"],
    help=f"Speed settings as key=value,key=value. draft_model={RANDOM}NAME has random weights.",
)
def main(
    workloads: list[str],
    model: str,
    rows: int,
    max_tokens: int,
    temperature: float,
    dtype: str,
    max_num_seqs: int | None,
    n: int,
    ignore_eos: bool,
    prefilled: bool,
    settings: list[str],
) -> None:
    base = SpeedSettings(dtype=dtype, max_num_seqs=max_num_seqs, kv_cache_memory_bytes=2**33)
    text = TextSettings(max_examples=rows, max_tokens=max_tokens, temperature=temperature)
    text = replace(text, n=n, ignore_eos=ignore_eos)
    backend, target = choose_backend(base), Checkpoint(model)
    plain = load_models(target, (), backend)
    if target.config.model_type in FUSED_ONLY:
        # Their heads read the last layer's output.
        plain.target.decoder.finish_in_body()

    @cache
    def models_with(name: str | None) -> Models:
        if name is None:
            return plain
        *_, drafter = open_drafters(replace(base, draft_model=name.removeprefix(RANDOM)), target)

        return Models(
            plain.target, [drafter.load(plain.target, DraftLoader(plain.target, backend, name))]
        )

    speeds = {setting: parse(setting, base) for setting in ("speculate=off", *settings)}
    for path in workloads:
        workload = read_workload((path,), text, target)
        sides = {k: Side(models_with(s.draft_model), s, workload) for k, s in speeds.items()}
        if prefilled:
            prefill(*sides.values())
        race(list(sides.values()))
        for setting, side in sides.items():
            figures = side.figures(sides["speculate=off"])
            rounded = {k: round(v, 3) if isinstance(v, float) else v for k, v in figures.items()}
            click.echo(json.dumps({"workload": path, "setting": setting} | rounded))


if __name__ == "__main__":
    main()
