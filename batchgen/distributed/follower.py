"""Starts the ranks of a tensor-parallel group, and runs the loop of every rank but the first."""

import gc
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import assert_never, cast, get_args

import torch
from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore

from batchgen.device.backend import Backend, choose_backend
from batchgen.device.context import StepContext
from batchgen.device.forward import Forward, Phases
from batchgen.device.memory import least_free
from batchgen.device.sparse import SparsePhases
from batchgen.device.transfer import upload
from batchgen.distributed import orders
from batchgen.distributed.group import Ranks
from batchgen.drafters.head import Head, HeadPhases
from batchgen.errors import Refusal
from batchgen.model.paged import PagedModel
from batchgen.process.followers import Followers, Loss
from batchgen.runtime.builder import allocate, load_head, load_shard
from batchgen.settings import SpeedSettings

# This ends a rank that hangs while loading. In a step, --step-timeout ends the group sooner.
TIMEOUT = timedelta(minutes=30)
LOOPBACK = "127.0.0.1"


@contextmanager
def start_ranks(speed: SpeedSettings, on_loss: Callable[[Loss], None]) -> Iterator[Backend]:
    """Start any other ranks, and yield rank 0's backend. `on_loss` must end this process."""
    backend, size = choose_backend(speed), speed.tensor_parallel_size
    if size == 1:
        yield backend
        return
    # The store would listen on every interface if it made its own socket.
    listener = socket.create_server((LOOPBACK, 0))
    port, threads = listener.getsockname()[1], torch.get_num_threads()
    store = TCPStore(LOOPBACK, port, size, True, TIMEOUT, False, master_listen_fd=listener.detach())
    with Followers(f"{__name__}:follow", size - 1, on_loss) as followers:
        followers.send((speed, port))
        yield _join(backend, Ranks(0, size, backend.device, followers.send), store)
    # RCCL's teardown could wait for the ranks that have just been ended.
    if backend.is_cpu:
        distributed.destroy_process_group()
    torch.set_num_threads(threads)


def follow(rank: int, pipe: Connection) -> None:
    speed, port = pipe.recv()
    backend, size = choose_backend(speed, rank), speed.tensor_parallel_size
    store = TCPStore(LOOPBACK, port, size, False, TIMEOUT)
    follower = Follower(_join(backend, Ranks(rank, size, backend.device), store))
    while True:
        follower.obey(pipe.recv())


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
        timeout=TIMEOUT,
        device_id=None if backend.is_cpu else backend.device,
    )
    return replace(backend, ranks=ranks)


class Follower:
    """A rank other than 0. It holds shards of the models, and does what rank 0 orders."""

    _ctx: StepContext
    _sparse: SparsePhases  # if the target drafts for itself

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._models: list[PagedModel | Head] = []
        self._forwards: list[Phases] = []

    @property
    def _target(self) -> PagedModel:
        return cast(PagedModel, self._models[0])

    def obey(self, order: orders.Order) -> None:
        backend = self._backend
        match order:
            case orders.LoadModel():
                # Rank 0 is refused too. It tells the user, and ends the group.
                with suppress(Refusal):
                    self._models[order.model :] = [load_shard(backend, order)]
            case orders.LoadHead():
                with suppress(Refusal):
                    self._models[order.model :] = [load_head(self._target, order)]
            case orders.UseTuning():
                order.tuning.apply(backend.kernels)
            case orders.Allocate():
                self._allocate(order)
            case orders.MeasureMemory():
                least_free(backend.device, backend.ranks)
            case orders.SwitchGraphs():
                self._ctx.graphs.switch(order.mode)
            case orders.AddPages():
                self._ctx.slots.add_pages(upload(order.new_pages, backend.device).long())
            case orders.CopyState():
                self._target.cache.copy_state(order.copies)
            case orders.KeepPercent():
                self._sparse.keep(order.percent)
            case orders.RunPhase():
                sparse = order.part in get_args(orders.SparsePart)
                with torch.inference_mode():
                    (self._sparse if sparse else self._forwards[order.model]).follow(order)
            case _:
                assert_never(order)

    def _allocate(self, order: orders.Allocate) -> None:
        if self._forwards:
            # The earlier graphs must be gone before the pool takes their memory.
            del self._ctx, self._forwards[:]
            vars(self).pop("_sparse", None)
            gc.collect()
        torch.cuda.empty_cache()
        self._ctx = allocate(self._target, [model.cache for model in self._models[1:]], order)
        self._forwards = [
            HeadPhases(self._ctx, m, self._backend.dtype)
            if isinstance(m, Head)
            else Forward(self._ctx, m)
            for m in self._models
        ]
        if order.capacity.kept_pages:
            self._sparse = SparsePhases(self._ctx, self._target, order.pages)
