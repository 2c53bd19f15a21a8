"""The roofline: a device's bandwidth and matmul rate, and the least time that they allow a run."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from batchgen.engine.capacity import Capacity
from batchgen.engine.request import Request
from batchgen.engine.speculation.cost_model import Floats, active_share
from batchgen.model.linear import Linear
from batchgen.model.paged import PagedModel

# The bytes to move when measuring bandwidth: far more than any cache holds.
CPU_BYTES, GPU_BYTES = 2**29, 2**31
# (tokens, inputs, outputs)
CPU_MATMULS = ((128, 1024, 4096), (1024, 1024, 2048))
GPU_MATMULS = ((8192, 8192, 8192), (8192, 4096, 14336))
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
        matmul = Linear(torch.randn(outputs, inputs, device=device, dtype=dtype))
        x = torch.randn(tokens, inputs, device=device, dtype=dtype)
        return 2 * tokens * inputs * outputs / best_seconds(lambda: matmul(x), device)

    return Machine(bandwidth, max(rate(*s) for s in (CPU_MATMULS if on_cpu else GPU_MATMULS)))


class Work(NamedTuple):
    bytes: float
    flops: float
    # The parts of those that are attention's, with any recurrent state.
    cache_bytes: float = 0.0
    attention_flops: float = 0.0

    def seconds(self, machine: Machine) -> float:
        return max(self.bytes / machine.bytes_per_second, self.flops / machine.flops)


class Bound(NamedTuple):
    shares: dict[str, float]  # of the least time, by what sets it: weights, KV or arithmetic
    speculation_ceiling: float  # the speed-up if drafts were free and always right


def find_bound(prefill: Work, decode: Work, machine: Machine) -> Bound:
    """Matmuls and attention run in turns, so each is bound by its own bytes or FLOPs.

    Speculation saves reads in decoding. It saves no arithmetic, and nothing in prefill.
    """
    seconds = dict.fromkeys(("weights", "KV", "arithmetic"), 0.0)
    saved = 0.0
    for work in (prefill, decode):
        matmuls = Work(work.bytes - work.cache_bytes, work.flops - work.attention_flops)
        for read, part in (
            ("weights", matmuls),
            ("KV", Work(work.cache_bytes, work.attention_flops)),
        ):
            waiting = part.seconds(machine) - part.flops / machine.flops
            seconds[read if waiting else "arithmetic"] += part.seconds(machine)
            saved += waiting * (work is decode)
    total = sum(seconds.values())
    return Bound({name: part / total for name, part in seconds.items()}, total / (total - saved))


def count_work(
    model: PagedModel, capacity: Capacity, requests: Sequence[Request]
) -> tuple[Work, Work]:
    """The work of prefill, without what the prefix cache saved, and that of decoding."""
    sizes = [(r.sample.cached_tokens, len(r.prompt), len(r.sample.tokens)) for r in requests]
    cached, prompt, new = np.array(sizes, float).T
    last = prompt + np.maximum(new - 1, 0)
    read, decoded = (prompt - cached).sum(), (last - prompt).sum()
    weights, body, head = model.weights, model.weights.body, model.weights.head

    def read_bytes(tokens: float, steps: float) -> float:
        active = active_share(weights.expert_share, tokens / max(steps, 1))
        return steps * (weights.dense_bytes + float(active) * weights.expert_bytes)

    # As many requests at once as the slots and the pool allow, until the longest ends.
    held = (prompt + new / 2 - cached).mean()
    steps = max((last - prompt).max(), decoded / min(capacity.slots, capacity.pool_tokens / held))
    prefill_bytes = read_bytes(read, np.ceil(read / capacity.step_tokens))
    prefill_flops = 2 * (body * read + head * len(requests))
    decode_bytes, decode_flops = read_bytes(decoded, steps), 2 * (body + head) * decoded
    written = read_back = prefill_attention = decode_attention = 0.0
    for layer in model.cache.layers:
        shape, token = layer.shape, layer.spec.token_bytes
        pair = 4 * shape.heads * shape.head_dim * bool(token)
        before, during, after = (count_pairs(end, shape.window) for end in (cached, prompt, last))
        written += token * read
        prefill_attention += pair * (during - before)
        read_back += token * (after - during) + layer.spec.slot_bytes * decoded
        decode_attention += pair * (after - during)
    return (
        Work(
            prefill_bytes + written, prefill_flops + prefill_attention, written, prefill_attention
        ),
        Work(
            decode_bytes + read_back, decode_flops + decode_attention, read_back, decode_attention
        ),
    )


def count_pairs(lengths: Floats, window: int) -> float:
    """How many keys the queries of these sequences see in all."""
    within = np.minimum(lengths, window or np.inf)
    return float((within * (within + 1) / 2 + (lengths - within) * window).sum())
