"""The acceptance kernel in Triton. Its reference is in acceptance.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.step_state import Report, Sequences, Work


@triton.jit
def accept_kernel(
    reported_counts: tl.tensor,
    reported_tokens: tl.tensor,
    reported_logprobs: tl.tensor,
    counts: tl.tensor,
    decoding: tl.tensor,
    sampled: tl.tensor,
    logprobs: tl.tensor,
    row_start: tl.tensor,
    end_tokens: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    computed: tl.tensor,
    limits: tl.tensor,
    tokens_stride: tl.tensor,
    ENDS: tl.constexpr,
    MOST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program settles one slot, with a lane for each of its rows."""
    slot = tl.program_id(0).to(tl.int64)
    start = tl.load(row_start + slot)
    rows = tl.load(row_start + slot + 1) - start
    length = tl.load(lengths + slot)
    limit = tl.load(limits + slot)
    steps = tl.arange(0, BLOCK)
    tail = tokens + slot * tokens_stride + length + steps

    picked = tl.load(sampled + start + steps, steps < rows, other=0)
    checked = (steps + 1 < rows) & (length + steps + 1 < limit)
    drafts = tl.load(tail, checked, other=0)
    ended = steps < 0
    for end in tl.static_range(ENDS):
        ended |= picked == tl.load(end_tokens + end)
    goes_on = checked & (picked == drafts) & ~ended
    count = tl.minimum(tl.min(tl.where(goes_on, BLOCK, steps)) + 1, rows)
    kept = steps < count
    finished = tl.max((ended & kept).to(tl.int32)) > 0

    tl.store(tail, picked, kept)
    tl.store(lengths + slot, length + count)
    tl.store(computed + slot, length + count - 1, count > 0)
    tl.store(limits + slot, length + count, finished)
    tl.store(counts + slot, count)
    tl.store(decoding + slot, (count > 0) & (length + count < limit) & ~finished)
    tl.store(reported_counts + slot, count)
    tl.store(reported_tokens + slot * MOST + steps, tl.where(kept, picked, 0), steps < MOST)
    if logprobs is not None:
        drawn = tl.load(logprobs + start + steps, kept, other=0.0)
        tl.store(reported_logprobs + slot * MOST + steps, drawn, steps < MOST)


def accept(
    sampled: Tensor,
    logprobs: Tensor | None,
    row_start: Tensor,
    end_tokens: Tensor,
    sequences: Sequences,
    work: Work,
    report: Report,
) -> None:
    slots, most = report.tokens.shape
    # One warp, so that no thread stores a length while another has yet to load it.
    accept_kernel[(slots,)](
        *(report.counts, report.tokens, report.logprobs, work.counts, work.decoding),
        *(sampled, logprobs, row_start, end_tokens, *sequences, sequences.tokens.stride(0)),
        ENDS=len(end_tokens),
        MOST=most,
        BLOCK=triton.next_power_of_2(most),
        num_warps=1,
    )
