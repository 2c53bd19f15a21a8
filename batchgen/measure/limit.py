"""The least time that the hardware allows for a run without speculation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from batchgen.engine.capacity import Capacity
from batchgen.engine.costs import Floats, woken_share
from batchgen.engine.request import Request
from batchgen.measure.machine import Machine
from batchgen.model.paged import PagedModel


class Work(NamedTuple):
    bytes: float
    flops: float

    def seconds(self, machine: Machine) -> float:
        return max(self.bytes / machine.bytes_per_second, self.flops / machine.flops)


def count_work(
    model: PagedModel, capacity: Capacity, requests: Sequence[Request]
) -> tuple[Work, Work]:
    """Of the prompts, less their shared pages, and of decoding."""
    sizes = [(r.sample.cached_tokens, len(r.prompt), len(r.sample.tokens)) for r in requests]
    cached, prompt, new = np.array(sizes, float).T
    last = prompt + np.maximum(new - 1, 0)
    read, decoded = (prompt - cached).sum(), (last - prompt).sum()
    weights, size = model.weights, model.cache.dtype.itemsize
    body, head = weights.body, weights.head

    def read_bytes(tokens: float, steps: float) -> float:
        woken = woken_share(weights.expert_share, tokens / max(steps, 1))
        return steps * (weights.dense_bytes + float(woken) * weights.expert_bytes)

    # As many requests at once as the slots and the pool allow, until the longest ends.
    held = (prompt + new / 2 - cached).mean()
    steps = max((last - prompt).max(), decoded / min(capacity.slots, capacity.pool_tokens / held))
    prefill_bytes = read_bytes(read, np.ceil(read / capacity.step_tokens))
    prefill_flops = 2 * (body * read + head * len(requests))
    decode_bytes, decode_flops = read_bytes(decoded, steps), 2 * (body + head) * decoded
    for shape in model.cache.shapes:
        cell, pair = 2 * shape.kv_heads * shape.head_dim * size, 4 * shape.heads * shape.head_dim
        before, during, after = (_pairs(end, shape.window) for end in (cached, prompt, last))
        prefill_bytes += cell * read
        prefill_flops += pair * (during - before)
        decode_bytes += cell * (after - during)
        decode_flops += pair * (after - during)
    return Work(prefill_bytes, prefill_flops), Work(decode_bytes, decode_flops)


def _pairs(lengths: Floats, window: int) -> float:
    """How many keys the queries of these sequences see in all."""
    within = np.minimum(lengths, window or np.inf)
    return float((within * (within + 1) / 2 + (lengths - within) * window).sum())
