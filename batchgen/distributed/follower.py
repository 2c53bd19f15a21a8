"""Starts the ranks of a tensor-parallel group, and runs the loop of every rank but the first."""

import gc
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore

from batchgen.device.backend import Backend, choose_backend
from batchgen.device.context import StepContext
from batchgen.device.forward import TARGET, Forward
from batchgen.device.graphs import Mode
from batchgen.device.memory import least_free
from batchgen.device.transfer import upload
from batchgen.distributed.group import Ranks
from batchgen.engine.capacity import Capacity
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.paged import PagedModel
from batchgen.process.followers import Followers, Loss
from batchgen.runtime.builder import Launching, Loading, load_model, usual_launching
from batchgen.settings import SpeedSettings
from batchgen.tuning.startup import Tuning

# For a rank that hangs while loading. In a step, --step-timeout ends the group sooner.
PATIENCE = timedelta(minutes=30)
LOOPBACK = "127.0.0.1"


@contextmanager
def leading(speed: SpeedSettings, on_loss: Callable[[Loss], None]) -> Iterator[Backend]:
    """Start the other ranks, if there are any. `on_loss` must end this process."""
    backend, size = choose_backend(speed), speed.tensor_parallel_size
    if size == 1:
        yield backend
        return
    # The store would listen on every interface if it made its own socket.
    listener = socket.create_server((LOOPBACK, 0))
    port, threads = listener.getsockname()[1], torch.get_num_threads()
    store = TCPStore(
        LOOPBACK, port, size, True, PATIENCE, False, master_listen_fd=listener.detach()
    )
    with Followers(f"{__name__}:follow", size - 1, on_loss) as followers:
        followers.tell(speed, port)
        yield _join(backend, Ranks(0, size, backend.device, followers.tell), store)
    # RCCL's teardown could wait for the ranks that have just been ended.
    if backend.is_cpu:
        distributed.destroy_process_group()
    torch.set_num_threads(threads)


def follow(rank: int, orders: Connection) -> None:
    speed, port = orders.recv()
    backend, size = choose_backend(speed, rank), speed.tensor_parallel_size
    store = TCPStore(LOOPBACK, port, size, False, PATIENCE)
    follower = Follower(_join(backend, Ranks(rank, size, backend.device), store))
    while True:
        name, *arguments = orders.recv()
        getattr(follower, name)(*arguments)


def _join(backend: Backend, ranks: Ranks, store: Store) -> Backend:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, loopback)
    torch.set_num_threads(max(torch.get_num_threads() // ranks.size, 1))
    distributed.init_process_group(
        "gloo" if backend.is_cpu else "nccl",
        store=store,
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=PATIENCE,
        device_id=None if backend.is_cpu else backend.device,
    )
    return replace(backend, ranks=ranks)


class Follower:
    """Each method is an order."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._models: list[PagedModel] = []
        self._stage: StepContext | None = None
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
        self._stage = stage = StepContext(capacity, self._backend.kernels, device, *how)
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
