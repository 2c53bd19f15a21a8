"""Tuning as an engine starts, and as `batchgen tune` and `doctor` see it."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

import batchgen
import batchgen_kernels
from batchgen.engine.capacity import Capacity
from batchgen.model.attention import LayerShape
from batchgen.model.paged import PagedModel
from batchgen.settings import SpeedSettings
from batchgen.tuning import tunable_op
from batchgen.tuning.cache import TuningCache
from batchgen.tuning.search import Clock, Outcome, Tuner
from batchgen.tuning.trials import list_trials
from batchgen.tuning.tunable_op import LibraryTuning
from batchgen_kernels import Kernels

# How long each candidate is repeated for, at start-up and in `batchgen tune`.
QUICK_MILLISECONDS, THOROUGH_MILLISECONDS = 20, 200


class Tuning(NamedTuple):
    """What was chosen. Rank 0 sends it to the other ranks."""

    chosen: Mapping[str, str] = {}  # as in a launch table
    library: LibraryTuning = LibraryTuning()

    def apply(self, kernels: Kernels) -> None:
        kernels.launch_table.chosen |= self.chosen
        tunable_op.use(self.library)

    def with_large_sizes(self, capacity: Capacity) -> Capacity:
        """Add the sizes that large steps are padded to, if tuned matmuls make that pay."""
        if not capacity.size_classes:
            return capacity
        sizes = {min(size, capacity.step_tokens) for size in self.library.large_sizes}
        return replace(capacity, size_classes=tuple(sorted(sizes.union(capacity.size_classes))))


def device_clock(kernels: Kernels, device: torch.device, milliseconds: int) -> Clock | None:
    """A clock that times launches on the GPU, or None where there is nothing to tune."""
    if device.type != "cuda" or kernels.name != "triton":
        return None
    from triton.testing import do_bench

    # It empties the GPU's caches before each launch, which also hides the time that Python takes.
    return Clock(lambda launch: do_bench(launch, 2, milliseconds, return_mode="median") / 1000)


def open_cache(speed: SpeedSettings, device: torch.device) -> TuningCache:
    import triton

    sources = sorted(Path(batchgen_kernels.__file__).parent.glob("*.py"))
    platform = {
        "batchgen": batchgen.__version__,
        "kernels": hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(),
        "torch": torch.__version__,
        "runtime": str(torch.version.hip or torch.version.cuda),
        "triton": triton.__version__,
    }
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        chip = getattr(gpu, "gcnArchName", "")
        platform["gpu"] = f"{gpu.name} {chip} {gpu.multi_processor_count}"
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return TuningCache(Path(speed.tune_cache or Path(caches, "batchgen", "tuning")), platform)


@torch.inference_mode()
def tune_kernels(
    models: Sequence[PagedModel],
    capacity: Capacity,
    speed: SpeedSettings,
    thorough: bool = False,
    shapes: Sequence[LayerShape] = (),
) -> Tuning:
    """Tune the models, of which the target is the first, and apply the result on this rank.

    `shapes` are those of the attention in drafters' heads.
    """
    target = models[0]
    milliseconds = THOROUGH_MILLISECONDS if thorough else QUICK_MILLISECONDS
    clock = device_clock(target.kernels, target.device, milliseconds)
    if clock is None or not speed.tune_seconds:
        return Tuning()
    table, cache = target.kernels.launch_table, open_cache(speed, target.device)
    trials = {
        trial.name: trial
        for model in models
        for trial in list_trials(model, capacity, shapes if model is target else ())
    }
    tuner = Tuner(table, cache, clock, speed.tune_seconds)
    outcomes = tuner.tune(list(trials.values()), again=thorough)
    table.summary |= {name: str(outcome) for name, outcome in outcomes.items()}

    name = tunable_op.entry_name(target)
    # On NVIDIA, TunableOp has only the default to choose from.
    if thorough and torch.version.hip:
        library = tunable_op.search(target, capacity, cache, tuner, clock)
    else:
        tunable_op.use(library := LibraryTuning(*cache.read(name) or ()))
    if library.rows:
        table.summary[name] = str(library)
    torch.cuda.empty_cache()
    return Tuning(dict(table.chosen), library)


def cached_summary(cache: TuningCache) -> dict[str, str]:
    """A line for people to read about each result in the cache."""
    return {
        name: str(LibraryTuning(*r) if name.startswith(tunable_op.PREFIX) else Outcome(**r))
        for name, r in cache
    }
