"""The longer search of `batchgen tune`."""

from collections.abc import Mapping
from pathlib import Path

from batchgen.device.memory import plan_batch
from batchgen.distributed.follower import leading
from batchgen.drafters.registry import open_drafter
from batchgen.errors import Refusal
from batchgen.measure.bench import give_up
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.support import context_limit
from batchgen.runtime.builder import load_models
from batchgen.settings import SpeedSettings, TextSettings
from batchgen.tuning import startup


def tune(text: TextSettings, speed: SpeedSettings) -> tuple[Mapping[str, str], Path]:
    """What was chosen, and the folder that keeps it."""
    with leading(speed, give_up) as backend:
        if startup.device_clock(backend.kernels, backend.device, 0) is None:
            raise Refusal(f"Tuning needs a GPU and the Triton kernels, and this is {backend}.")
        target = Checkpoint(text.model, text.revision, dummy=text.load_format == "dummy")
        models = load_models(target, open_drafter(speed, target), backend, text)
        context, _ = context_limit(target.config)
        capacity = plan_batch(speed, backend.device, context, graphs=True, page_lookahead=0)
        startup.tune_kernels(models.paged, capacity, speed, thorough=True)
        return backend.kernels.launch_table.summary, startup.open_cache(
            speed, backend.device
        ).folder
