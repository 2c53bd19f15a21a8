"""What every rank but the first does: it runs its share of the models as rank 0 orders."""

import gc

import numpy as np
import torch
from numpy.typing import NDArray

from batchgen.assembly import Launching, Loading, load_model, usual_launching
from batchgen.device.backend import Backend
from batchgen.device.forward import TARGET, Forward
from batchgen.device.graphs import Mode
from batchgen.device.memory import least_free
from batchgen.device.stage import Stage
from batchgen.device.transfer import upload
from batchgen.engine.capacity import Capacity
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.paged import PagedModel
from batchgen.tuning.startup import Tuning


class Follower:
    """Each method is an order."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._models: list[PagedModel] = []
        self._stage: Stage | None = None
        self._forwards: list[Forward] = []

    def load(self, role: int, folder: str, dummy: bool, how: Loading) -> None:
        checkpoint = Checkpoint(folder, dummy=dummy)
        self._models[role:] = [load_model(checkpoint, self._backend, how)]

    def use_tuning(self, tuning: Tuning) -> None:
        tuning.apply(self._backend.kernels)

    def set_stage(self, capacity: Capacity, pages: int, launching: Launching | None) -> None:
        device, self._stage, self._forwards = self._backend.device, None, []
        # An earlier stage's graphs must be gone before the pool takes their memory.
        gc.collect()
        torch.cuda.empty_cache()
        self._models[TARGET].cache.arrange(capacity.groups)
        for model in self._models:
            model.cache.allocate(pages)
        how = launching or usual_launching(self._models[TARGET], capacity)
        self._stage = stage = Stage(capacity, self._backend.kernels, device, *how)
        self._forwards = [Forward(stage, model, role) for role, model in enumerate(self._models)]

    def switch_graphs(self, mode: Mode) -> None:
        assert self._stage is not None
        self._stage.graphs.switch(mode)

    def report_memory(self) -> None:
        least_free(self._backend.device, self._backend.ranks)

    def add_pages(self, new_pages: NDArray[np.int32]) -> None:
        assert self._stage is not None
        self._stage.slots.add_pages(upload(new_pages, self._backend.device).long())

    @torch.inference_mode()
    def run(self, role: int, part: str, size: int, capturing: bool) -> None:
        self._forwards[role].follow(part, size, capturing)
