"""The longer search of `batchgen tune`."""

from collections.abc import Mapping
from pathlib import Path

from batchgen.device.memory import plan_capacity
from batchgen.distributed.follower import start_ranks
from batchgen.drafters.registry import open_drafters
from batchgen.errors import Refusal
from batchgen.measure.bench import give_up
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.runtime.builder import load_models
from batchgen.settings import SpeedSettings, TextSettings
from batchgen.tuning import startup


def tune(text: TextSettings, speed: SpeedSettings) -> tuple[Mapping[str, str], Path]:
    """What was chosen, and the folder that keeps it."""
    with start_ranks(speed, give_up) as backend:
        if startup.device_clock(backend.kernels, backend.device, 0) is None:
            raise Refusal(f"Tuning needs a GPU and the Triton kernels, and this is {backend}.")
        target = Checkpoint(text.model, text.revision, dummy=text.load_format == "dummy")
        models = load_models(target, open_drafters(speed, target), backend, text)
        context, _ = context_limit(target.config)
        capacity = plan_capacity(speed, backend.device, context, graphs=True)
        startup.tune_kernels(models.decoders, capacity, speed, thorough=True)
        cache = startup.open_cache(speed, backend.device)
        return backend.kernels.launch_table.summary, cache.folder
