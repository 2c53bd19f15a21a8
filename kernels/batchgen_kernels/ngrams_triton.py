"""Prompt lookup and the n-gram table in Triton. The references are in ngrams.py."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import ngrams
from batchgen_kernels.ngrams import LONGEST_MATCH, RANKED_MATCH

WINDOW = tl.constexpr(ngrams.WINDOW)
FIELD = tl.constexpr(ngrams.FIELD)
FIRST_MIXER = tl.constexpr(ngrams.MIXERS[0])
SECOND_MIXER = tl.constexpr(ngrams.MIXERS[1])
LOOKUP_WON = tl.constexpr(ngrams.LOOKUP_WON)
TABLE_WON = tl.constexpr(ngrams.TABLE_WON)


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
    """One program searches one slot's tokens, with a lane for each possible end of a match."""
    slot = tl.program_id(0).to(tl.int64)
    row = tokens + slot * tokens_stride
    length = tl.load(lengths + slot)
    # A score packs a match's length above its end, so its maximum is the latest longest match.
    scores = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, length - 1, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matching = ends < length - 1
        matched = tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(RANKED):
            matching &= ends >= back
            wanted = tl.load(row + tl.maximum(length - 1 - back, 0))
            matching &= tl.load(row + ends - back, matching, other=0) == wanted
            matched += matching.to(tl.int32)
        scores = tl.maximum(scores, (matched << 26) + ends)
    best = tl.max(scores)
    match = best >> 26
    source = best - (match << 26) + 1
    depths = tl.arange(0, BLOCK_C)
    positions = source + depths % tl.maximum(length - source, 1)
    copied = tl.load(row + positions, depths < tl.where(match > 0, COUNT, 0), other=0)
    tl.store(drafts + slot * COUNT + depths, copied, depths < COUNT)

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


@triton.jit
def context_lengths() -> tl.tensor:
    """Return ngrams.ORDERS, one per lane. The formula gives exactly those eight numbers."""
    lanes = tl.arange(0, 8)
    return 1 + lanes + lanes * lanes * lanes // 42


@triton.jit
def load_window(row: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Load the tokens before `end` as a ring buffer: position p goes to lane p % WINDOW."""
    positions = end - 1 - ((end - 1 - tl.arange(0, WINDOW)) & (WINDOW - 1))
    return tl.load(row + positions, positions >= 0, other=-1)


@triton.jit
def hash_contexts(window: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Hash the last n tokens of the window for each n in ngrams.ORDERS, one per lane."""
    ages = (end - 1 - tl.arange(0, WINDOW)) & (WINDOW - 1)
    terms = ((window.to(tl.int64) + 2) * WINDOW + ages) * FIRST_MIXER
    terms = (terms ^ (terms >> 32)) * SECOND_MIXER
    terms ^= terms >> 29
    return tl.sum(tl.where(ages[None, :] < context_lengths()[:, None], terms[None, :], 0), 1)


@triton.jit
def learn_kernel(
    table: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    counts: tl.tensor,
    tokens_stride: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """One program counts one slot's new tokens in turn, with a lane for each context length."""
    slot = tl.program_id(0).to(tl.int64)
    row = tokens + slot * tokens_stride
    length = tl.load(lengths + slot)
    for position in range(length - tl.load(counts + slot), length):
        token = tl.load(row + position).to(tl.int64)
        hashes = hash_contexts(load_window(row, position), position)
        indices, tags = table + (hashes & (SIZE - 1)), (hashes >> 40) & FIELD
        entries = tl.load(indices)
        ours, right = entries >> 32 == tags, (entries >> 8) & FIELD == token
        hits = ((entries >> 4) & 15) + tl.where(ours, right.to(tl.int64), -1)
        misses = (entries & 15) + (ours & ~right).to(tl.int64)
        replaced = (hits <= 0) | (ours & ~right & (misses > 2 * hits))
        full = ((hits > 15) | (misses > 15)).to(tl.int64)
        kept = entries >> 8 << 8 | (hits + full) >> full << 4 | misses >> full
        fresh = tags << 32 | token << 8 | 16 | ours.to(tl.int64)
        if token >= 0:
            tl.store(indices, tl.where(replaced, fresh, kept))
        tl.debug_barrier()


@triton.jit
def guess_kernel(
    drafts: tl.tensor,
    buckets: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    lengths: tl.tensor,
    copied: tl.tensor,
    matches: tl.tensor,
    chance: tl.tensor,
    tokens_stride: tl.tensor,
    SIZE: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program drafts for one slot, token by token, with a lane for each context length."""
    slot = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + slot)
    if length == 0:
        depths = tl.arange(0, BLOCK)
        tl.store(drafts + slot * COUNT + depths, 0, depths < COUNT)
        tl.store(buckets + slot * COUNT + depths, 0, depths < COUNT)
        return
    match = tl.load(matches + slot)
    window = load_window(tokens + slot * tokens_stride, length)
    orders, lanes = context_lengths(), tl.arange(0, 8)
    # These give ngrams.MATCH_LEVELS and ODDS_LEVELS in lanes 0 to 6. Lane 7 is masked out below.
    match_levels = tl.where(lanes < 4, lanes + 1, tl.where(lanes == 4, 6, (lanes - 4) * 10))
    odds_levels = tl.where(lanes == 0, 1, 16 << lanes)
    going = length > 0
    for depth in range(COUNT):
        hashes = hash_contexts(window, length + depth)
        entries = tl.load(table + (hashes & (SIZE - 1)))
        low = entries.to(tl.int32)
        odds = 64 * ((low >> 4) & 15) * orders // ((low & 15) * orders + 3)
        scores = tl.where(entries >> 32 == (hashes >> 40) & FIELD, odds, 0) * 32 + orders
        best = tl.max(scores)
        from_table = tl.sum(tl.where(scores == best, (low >> 8) & FIELD, 0))
        strength = tl.sum(((best >> 5 >= odds_levels) & (lanes < 7)).to(tl.int32))
        bucket = 8 * tl.sum(((match >= match_levels) & (lanes < 7)).to(tl.int32)) + strength

        copy = tl.load(copied + slot * COUNT + depth)
        conflict = (match > 0) & (strength > 0) & (from_table != copy)
        table_chance = tl.load(chance + 64 * TABLE_WON + bucket)
        overruled = conflict & (table_chance > tl.load(chance + 64 * LOOKUP_WON + bucket))
        follows = (match > 0) & ~overruled
        going &= bucket > 0
        draft = tl.where(follows, copy, from_table)
        bucket += 64 * tl.where(overruled, TABLE_WON, conflict.to(tl.int32))
        tl.store(drafts + slot * COUNT + depth, tl.where(going, draft, 0))
        tl.store(buckets + slot * COUNT + depth, tl.where(going, bucket, 0))
        match = tl.where(follows, match + 1, 0)
        window = tl.where(tl.arange(0, WINDOW) == (length + depth) % WINDOW, draft, window)


def learn(table: Tensor, tokens: Tensor, length: Tensor, counts: Tensor) -> None:
    learn_kernel[(len(length),)](
        table, tokens, length, counts, tokens.stride(0), SIZE=len(table), num_warps=1
    )


def guess(
    table: Tensor, tokens: Tensor, length: Tensor, copied: Tensor, match: Tensor, chance: Tensor
) -> tuple[Tensor, Tensor]:
    drafts, buckets = torch.empty_like(copied), torch.empty_like(copied)
    guess_kernel[(len(length),)](
        *(drafts, buckets, table, tokens, length, copied, match, chance, tokens.stride(0)),
        SIZE=len(table),
        COUNT=copied.shape[1],
        BLOCK=triton.next_power_of_2(copied.shape[1]),
        num_warps=1,
    )
    return drafts, buckets
