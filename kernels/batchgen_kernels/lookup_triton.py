"""N-gram lookup in Triton. Its twin is in lookup.py."""

import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels.lookup import LONGEST_MATCH, RANKED_MATCH


@triton.jit
def lookup_kernel(
    drafts: tl.tensor,
    matches: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    tokens_stride: tl.tensor,
    COUNT: tl.constexpr,
    RANKED: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """One program scans one slot's tokens, with a lane for each place where a match could end."""
    slot = tl.program_id(0).to(tl.int64)
    row = tokens + slot * tokens_stride
    length = tl.load(lengths + slot)
    # A match's length and its end share one number, so that one maximum ranks by both.
    ranks = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length - 1, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matching = ends < length - 1
        matched = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(RANKED):
            matching &= ends >= back
            wanted = tl.load(row + tl.maximum(length - 1 - back, 0))
            matching &= tl.load(row + ends - back, matching, other=0) == wanted
            matched += matching.to(tl.int32)
        ranks = tl.maximum(ranks, (matched << 26) + ends)
    best = tl.max(ranks)
    match = best >> 26
    source = best - (match << 26) + 1
    steps = tl.arange(0, BLOCK_C)
    places = source + steps % tl.maximum(length - source, 1)
    copied = tl.load(row + places, steps < tl.where(match > 0, COUNT, 0), other=0)
    tl.store(drafts + slot * COUNT + steps, copied, steps < COUNT)

    ages = tl.arange(0, LONGEST)
    inside = ages < tl.where(match > 0, source, 0)
    earlier = tl.load(row + source - 1 - ages, inside, other=0)
    same = inside & (earlier == tl.load(row + length - 1 - ages, inside, other=0))
    tl.store(matches + slot, tl.min(tl.where(same, LONGEST, ages)))


def lookup(tokens: Tensor, length: Tensor, count: int) -> tuple[Tensor, Tensor]:
    slots = len(length)
    drafts, match = tokens.new_empty((slots, count)), tokens.new_empty(slots)
    lookup_kernel[(slots,)](
        drafts,
        match,
        tokens,
        length,
        tokens.stride(0),
        COUNT=count,
        RANKED=RANKED_MATCH,
        LONGEST=LONGEST_MATCH,
        BLOCK=1024,
        BLOCK_C=triton.next_power_of_2(count),
    )
    return drafts, match
