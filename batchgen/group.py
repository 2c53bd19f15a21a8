"""Joins the processes that share one model, by RCCL on GPUs and by Gloo on a CPU."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection

import torch
from torch import distributed
from torch._C._distributed_c10d import Store, TCPStore

from batchgen.config import SpeedSettings
from batchgen.device.backend import Backend, choose_backend
from batchgen.follower import Follower
from batchgen.model.ranks import Ranks
from batchgen.process.followers import Followers, Loss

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
