"""The device's real memory bandwidth and matrix rate."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from batchgen.model.linear import Linear

# Far beyond any cache.
CPU_BYTES, GPU_BYTES = 2**29, 2**31
# (tokens, inputs, outputs)
CPU_PRODUCTS = ((128, 1024, 4096), (1024, 1024, 2048))
GPU_PRODUCTS = ((8192, 8192, 8192), (8192, 4096, 14336))
TRIAL_SECONDS, TRIALS = 0.1, 5


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def best_seconds(work: Callable[[], object], device: torch.device) -> float:
    """For one call, in the fastest of a few bursts."""

    def burst(calls: int) -> float:
        wait_for(device)
        started = time.perf_counter()
        for _ in range(calls):
            work()
        wait_for(device)
        return (time.perf_counter() - started) / calls

    work()
    calls = max(int(TRIAL_SECONDS / burst(1)), 1)
    return min(burst(calls) for _ in range(TRIALS))


@torch.inference_mode()
def measure_machine(device: torch.device, dtype: torch.dtype) -> Machine:
    on_cpu = device.type == "cpu"
    size = CPU_BYTES if on_cpu else GPU_BYTES
    memory = torch.ones(size // 4, device=device)
    low, high = memory.chunk(2)
    reading = Linear(memory.view(-1, 2048))
    moves = (memory.sum, lambda: low.copy_(high), lambda: reading(low[None, :2048]))
    bandwidth = size / min(best_seconds(move, device) for move in moves)

    def rate(tokens: int, inputs: int, outputs: int) -> float:
        product = Linear(torch.randn(outputs, inputs, device=device, dtype=dtype))
        x = torch.randn(tokens, inputs, device=device, dtype=dtype)
        return 2 * tokens * inputs * outputs / best_seconds(lambda: product(x), device)

    return Machine(bandwidth, max(rate(*s) for s in (CPU_PRODUCTS if on_cpu else GPU_PRODUCTS)))
