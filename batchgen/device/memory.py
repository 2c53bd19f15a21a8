"""Sizes the batch and the KV pool for the device."""

from collections.abc import Sequence

import psutil
import torch

from batchgen.config import Capacity, SpeedSettings
from batchgen.errors import Refusal
from batchgen.model.paged import PagedModel
from batchgen_kernels.kv_cache import PAGE_SIZE

GIB = 2**30
CPU_POOL_BYTES = 4 * GIB
# (slots, tokens a step). A CPU gains nothing from steps whose activations leave its cache.
CPU_BATCH = (128, 1024)
GPU_BATCH = (1024, 8192)


def plan_capacity(
    models: Sequence[PagedModel], speed: SpeedSettings, context: int, drafts: int
) -> Capacity:
    """`models` is the target, then any draft model. Each page holds keys and values for all."""
    target = models[0]
    slots, step_tokens = CPU_BATCH if target.device.type == "cpu" else GPU_BATCH
    slots = speed.max_num_seqs or slots
    step_tokens = speed.max_num_batched_tokens or max(step_tokens, slots)
    slots = min(slots, step_tokens)

    if speed.kv_cache_memory_bytes is not None:
        budget = speed.kv_cache_memory_bytes
    elif target.device.type == "cpu":
        budget = min(CPU_POOL_BYTES, psutil.virtual_memory().available // 2)
    else:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(target.device)
        working = _step_bytes(target, step_tokens, slots * (drafts + 1)) + 5 * slots * context
        budget = free - int((1 - speed.gpu_memory_utilization) * total) - working

    page_bytes = sum(model.page_bytes for model in models)
    if budget < 2 * page_bytes:
        raise Refusal(
            f"{max(budget, 0):,} bytes are left for the KV cache, and each page of {PAGE_SIZE} "
            f"tokens takes {page_bytes:,}. Raise --kv-cache-memory-bytes or "
            "--gpu-memory-utilization, or lower --max-num-batched-tokens."
        )
    return Capacity(
        slots=slots,
        step_tokens=step_tokens,
        pages=min(budget // page_bytes, 1 + slots * -(-context // PAGE_SIZE)),
        page_size=PAGE_SIZE,
        context=context,
        drafts=drafts,
    )


def _step_bytes(model: PagedModel, tokens: int, rows: int) -> int:
    """A generous estimate of a step's activations, logits and library workspaces."""
    config = model.module.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    activations = tokens * (4 * inner + 12 * config.hidden_size)
    # A soft cap on the logits holds a second copy.
    logits = 2 * min(rows, tokens) * config.vocab_size
    return (activations + logits) * model.dtype.itemsize + GIB
