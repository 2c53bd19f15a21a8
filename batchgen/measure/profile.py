"""Where the time of some steps goes, by kind of kernel."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import ProfilerActivity, profile

# The first that matches a kernel's name.
KINDS = {
    "attention": r"paged_attention|schedule_kernel",
    "fused layers": r"add_norm|silu_mul|rotate_and_store|rotary_table|write_kv|quantize_kernel",
    "sampling": r"sample|logprobs|accept",
    "n-grams": r"lookup|learn|guess",
    "matrix products": r"product_kernel|multiply|linear|gem[mv]|::(add)?mm|Cijk|nvjet|cu(tl|bl)as",
    "expert routing": r"choose_experts|group_pairs|combine_kernel",
    "other": r"",
}


class Profile:
    def __init__(self, device: torch.device) -> None:
        # The profiler would log each start and stop.
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")
        self._on_gpu = device.type == "cuda"
        self._microseconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def watching(self) -> Iterator[None]:
        activity = ProfilerActivity.CUDA if self._on_gpu else ProfilerActivity.CPU
        with profile(activities=[activity], acc_events=True) as profiler:
            yield
        for event in profiler.key_averages():
            kind = next(kind for kind, names in KINDS.items() if re.search(names, event.key))
            spent = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            self._microseconds[kind] += spent

    def shares(self) -> dict[str, float]:
        total = sum(self._microseconds.values())
        return {kind: self._microseconds[kind] / total for kind in KINDS if total}
