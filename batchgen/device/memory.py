"""Sizes the batch and the KV pool for the device."""

import ctypes
import gc
import platform
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import psutil
import torch
from transformers import PreTrainedConfig

from batchgen.device.backend import Backend
from batchgen.device.graphs import size_classes
from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.distributed.orders import MeasureMemory
from batchgen.engine.cache_layout import ONE_GROUP, CacheLayout, Groups
from batchgen.engine.capacity import Capacity
from batchgen.errors import Refusal
from batchgen.model.footprint import measure_footprint
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.settings import Precision, SpeedSettings
from batchgen_kernels.attention import PAGE_SIZE

CPU_POOL_BYTES = 4 * 2**30
# (slots, tokens a step). A CPU gains nothing from steps whose activations leave its cache.
CPU_BATCH = (128, 1024)
GPU_BATCH = (1024, 8192)
MOST_DRAFTS = 16
# Logits are the largest tensor of a step, and a full batch has no use for many drafts.
LOGITS_A_SLOT, LEAST_LOGITS = 4, 256

# Memory for activations, logits and graphs: this much, or this share of a small GPU.
WORKING_BYTES, WORKING_SHARE = 4 * 2**30, 1 / 8
# Recurrent states take a share of the memory that suits the expected lengths. It is kept within
# these bounds, since prompts may be far longer than expected, and completions far shorter.
STATE_SHARES = (1 / 3, 2 / 3)
SLOTS_A_SNAPSHOT, SNAPSHOT_BOUNDS = 16, (4, 32)

# Options of glibc's mallopt.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4


def default_slots(device: torch.device) -> int:
    return (CPU_BATCH if device.type == "cpu" else GPU_BATCH)[0]


def plan_capacity(
    speed: SpeedSettings,
    device: torch.device,
    context: int,
    graphs: bool,
    groups: Groups = ONE_GROUP,
) -> Capacity:
    """The batch's sizes. `pages` is the most that the slots could use, which may not fit."""
    slots, step_tokens = CPU_BATCH if device.type == "cpu" else GPU_BATCH
    slots = speed.max_num_seqs or slots
    step_tokens = speed.max_num_batched_tokens or max(step_tokens, slots)
    slots = min(slots, step_tokens)
    drafts = 0 if speed.speculate == "off" else speed.num_speculative_tokens
    if drafts is None:
        drafts = MOST_DRAFTS
        logits = min(max(LOGITS_A_SLOT * slots, LEAST_LOGITS), slots * (drafts + 1))
    else:
        logits = slots * (drafts + 1)
    return Capacity(
        slots=slots,
        step_tokens=step_tokens,
        step_logits=min(logits, step_tokens),
        size_classes=size_classes(step_tokens) if graphs else (),
        pages=1 + slots * groups.size * -(-context // PAGE_SIZE),
        page_size=PAGE_SIZE,
        groups=groups,
        context=context,
        drafts=drafts,
        fixed_drafts=speed.num_speculative_tokens is not None,
    )


def count_snapshots(layout: CacheLayout, slots: int) -> int:
    least, most = SNAPSHOT_BOUNDS
    needed = layout.slot_bytes and layout.prefix_caching
    shared = min(max(slots // SLOTS_A_SNAPSHOT, least), most)
    return shared + slots * layout.dialogues if needed else 0


def with_recurrent_slots(
    speed: SpeedSettings, layout: CacheLayout, budget: float, length: float, most: int
) -> SpeedSettings:
    """Choose --max-num-seqs if each slot has a state, which comes out of the cache's `budget`.

    `length` is that of a running request, on average.
    """
    if speed.max_num_seqs or not layout.slot_bytes:
        return speed
    share = layout.slot_bytes / (layout.slot_bytes + layout.request_bytes(length))
    rows = int(budget * min(max(share, STATE_SHARES[0]), STATE_SHARES[1]) / layout.slot_bytes)
    rows -= count_snapshots(layout._replace(dialogues=False), rows)
    return replace(speed, max_num_seqs=min(max(rows // (1 + layout.dialogues), 1), most))


def cache_budget(speed: SpeedSettings, device: torch.device, ranks: int) -> float:
    """About what the caches will get, before a trial run can tell."""
    if speed.kv_cache_memory_bytes is not None:
        return speed.kv_cache_memory_bytes
    if device.type != "cuda":
        return min(2 * CPU_POOL_BYTES, _free_for_cpu_cache(ranks))
    total = torch.cuda.mem_get_info(device)[1]
    kept = (1 - speed.gpu_memory_utilization) * total + min(WORKING_BYTES, total * WORKING_SHARE)
    return free_bytes(device) - kept


def fit_layout(capacity: Capacity, layout: CacheLayout) -> Capacity:
    """Add what the caches ask of the batch."""
    drafts = capacity.drafts if layout.max_drafts is None else layout.max_drafts
    return replace(
        capacity,
        drafts=min(capacity.drafts, drafts),
        prefix_caching=layout.prefix_caching,
        snapshots=count_snapshots(layout, capacity.slots),
        state_positions=int(layout.slot_bytes / layout.request_bytes(1)),
    )


def _free_for_cpu_cache(ranks: int) -> int:
    return min(psutil.virtual_memory().available, _free_address_space() // 2) // (2 * ranks)


def count_logical_pages(
    speed: SpeedSettings,
    device: torch.device,
    layout: CacheLayout,
    slots: int,  # and snapshots
    trial: Callable[[], object],
    ranks: Ranks = SINGLE_RANK,
    beside_page: int = 0,  # bytes that a physical page needs outside the pool
) -> int:
    """How many logical pages fit. Each takes a physical page for every group of layers.

    `trial` runs the largest steps over a tiny pool, and returns all that it has built.
    """
    page_bytes = PAGE_SIZE * layout.token_bytes * layout.groups.size
    if speed.kv_cache_memory_bytes is not None:
        budget = speed.kv_cache_memory_bytes - slots * layout.slot_bytes
    elif device.type == "cpu":
        budget = min(CPU_POOL_BYTES, _free_for_cpu_cache(ranks.size) - slots * layout.slot_bytes)
    else:
        free, total = _left_after(trial, device, ranks)
        budget = free - int((1 - speed.gpu_memory_utilization) * total)
        page_bytes += beside_page * layout.groups.size
    if budget < 2 * page_bytes:
        raise Refusal(
            f"{max(budget, 0):,} bytes are left for the KV cache, and each page of {PAGE_SIZE} "
            f"tokens takes {page_bytes:,}. Raise --kv-cache-memory-bytes or "
            "--gpu-memory-utilization, or lower "
            + ("--max-num-seqs." if layout.slot_bytes else "--max-num-batched-tokens.")
        )
    return budget // page_bytes


def batch_bytes(capacity: Capacity, token_bytes: int, slot_bytes: int = 0) -> dict[str, int]:
    """The least that the batch's buffers take, by the flags that size them.

    `token_bytes` is what a step keeps for each of its tokens, and `slot_bytes` a recurrent state.
    """
    entries = capacity.width + capacity.drafts + capacity.groups.size * capacity.slot_pages
    return {
        "--max-num-seqs times --max-model-len": capacity.slots * entries * torch.int32.itemsize,
        "--max-num-batched-tokens": capacity.step_tokens * token_bytes,
        "--max-num-seqs": (capacity.slots + capacity.snapshots) * slot_bytes,
    }


def check_sizes(needs: dict[str, int], room: int) -> None:
    """Refuse sizes that can't be allocated together, by the flag that asks for the most."""
    if sum(needs.values()) > room:
        flag = max(needs, key=needs.__getitem__)
        left = max(room - sum(needs.values()) + needs[flag], 0)
        raise Refusal(
            f"{flag} asks for {needs[flag] / 2**30:,.1f} GiB, and the device has "
            f"{left / 2**30:,.1f} GiB left for it. Lower it."
        )


def free_bytes(device: torch.device, untouched: bool = False) -> int:
    """The most that this process could still allocate.

    A CPU's KV pool is `untouched`: it takes no memory until it is used, if it ever is.
    """
    if device.type != "cuda":
        memory = psutil.virtual_memory()
        return min(memory.total if untouched else memory.available, _free_address_space())
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@contextmanager
def allocating() -> Iterator[None]:
    """For sizes that pass `check_sizes`, and still don't fit beside a step's activations."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError, and mmap an OSError.
        by_type = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not by_type and "allocate memory" not in str(error):
            raise
        raise Refusal(
            f"The batch and the KV cache don't fit in the device's memory: {error} Lower "
            "--kv-cache-memory-bytes, --max-num-batched-tokens, --max-num-seqs or "
            "--ngram-table-bytes."
        ) from error


def check_host_memory(config: PreTrainedConfig, precision: Precision, backend: Backend) -> None:
    """Refuse a model that is too large for a CPU run, which Linux would kill with no message."""
    ranks, total = backend.ranks.size, psutil.virtual_memory().total
    skeleton = build_skeleton(config, backend.dtype)
    if (weights := ranks * measure_footprint(skeleton, ranks, precision).weight_bytes) > total:
        raise Refusal(
            f"The model does not fit this machine's {total / 2**30:,.0f} GiB of memory: its "
            f"weights take {weights / 2**30:,.0f} GiB on {backend}. Use GPUs, or a smaller model."
        )


def _free_address_space() -> int:
    """Login nodes often limit a process's address space, which even an unused pool takes up."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return limit - psutil.Process().memory_info().vms


def _left_after(trial: Callable[[], object], device: torch.device, ranks: Ranks) -> tuple[int, int]:
    """Free and total bytes, asked of the driver so that graphs and workspaces count too."""
    torch.cuda.empty_cache()
    built = trial()
    # torch still holds the memory of the last step's activations and logits.
    ranks.send(MeasureMemory())
    left = least_free(device, ranks)
    del built
    gc.collect()
    torch.cuda.empty_cache()
    return left


def least_free(device: torch.device, ranks: Ranks) -> tuple[int, int]:
    free, total = torch.cuda.mem_get_info(device)
    return ranks.least(free), total


def heap_for_loading() -> None:
    """Have glibc map each large tensor on its own, so that freed copies leave no holes."""
    _set({M_MMAP_THRESHOLD: 2**20, M_MMAP_MAX: 65536})


def heap_for_steps() -> None:
    """Have glibc keep a step's freed memory, or the next step would fault it in again."""
    _set({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**28})


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
