"""The inner loop of paged attention in Triton: one tile of queries over a range of keys.

An FP8 cache is passed as int32 words of four values, if head_dim is a multiple of 4. The `FP8`
argument names the chip's native format, "fn" or "fnuz", and is "" if there is none to use.
"""

import triton
import triton.language as tl

from batchgen_kernels.attention import Mask
from batchgen_kernels.fp8_triton import widen

CAUSAL, BLOCK_MASK = tl.constexpr(int(Mask.CAUSAL)), tl.constexpr(int(Mask.BLOCK))
LOG2_E = tl.constexpr(1.4426950408889634)
# gfx90a's matrix unit flushes float16 below 2**-14 to zero, so softmax weights are scaled by 2**14.
FLOAT16_HEADROOM = tl.constexpr(14)


@triton.jit
def load_rows(pointers: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Load a 2D tile, with zeros in the columns from WIDTH on."""
    if pointers.shape[1] == WIDTH:
        return tl.load(pointers)
    else:
        return tl.load(pointers, tl.arange(0, pointers.shape[1])[None, :] < WIDTH, other=0)


@triton.jit
def load_block(
    cache: tl.tensor,
    starts: tl.tensor,  # [keys] int64
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # [keys, BLOCK]
    pointers = cache + (starts[:, None] + tl.arange(0, BLOCK)[None, :])
    if WIDTH * cache.dtype.element_ty.primitive_bitwidth % 128 == 0:
        pointers = tl.multiple_of(pointers, (1, 16))
    return load_rows(pointers, WIDTH)


@triton.jit
def load_pages(table: tl.tensor, block: tl.tensor, end: tl.tensor, PAGES: tl.constexpr) -> tl.tuple:
    """Load the page numbers of a block of keys as scalars. `block` is clamped to below `end`."""
    pages: tl.tuple = ()
    for i in tl.static_range(PAGES):
        pages += (tl.load(table + tl.maximum(tl.minimum(block, end - 1) * PAGES + i, 0)),)
    return pages


@triton.jit
def widen_words(
    words: tl.tensor,  # [keys, words] int32
    DTYPE: tl.constexpr,
    FP8: tl.constexpr,
) -> tl.tensor:  # [keys, words, 2, 2]: the FP8 values as DTYPE, halved if FP8 is "fnuz"
    if FP8 != "":
        even = tl.join(words.to(tl.uint8), (words >> 16).to(tl.uint8))
        odd = tl.join((words >> 8).to(tl.uint8), (words >> 24).to(tl.uint8))
        return widen(tl.join(even, odd), DTYPE, FP8)
    else:
        # Shift the sign, exponent and mantissa of two values at a time into float16's fields. That
        # gives 2**-8 times the value. Multiplying by 256 corrects it, and leaves no subnormals.
        even = ((words & 0x00FF00FF) + (words & 0x00800080)) << 7
        odd = ((words >> 1) & 0x3F803F80) | (words & (0x80008000 - 2**32))
        even = tl.join(even.to(tl.int16), (even >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        odd = tl.join(odd.to(tl.int16), (odd >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        return tl.join(even * 256.0, odd * 256.0).to(DTYPE)


@triton.jit
def round_weights(weights: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Cast the softmax weights to the dtype of V, for the second matmul."""
    if DTYPE == tl.bfloat16:  # noqa: SIM300
        # Round by hand: before gfx950 a cast takes five instructions, to handle ties and NaN. Ties
        # don't matter here, and a NaN still reaches the output through the softmax denominator.
        bits = weights.to(tl.uint32, bitcast=True) + 0x8000
        return (bits >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        return weights.to(DTYPE)


@triton.jit
def note_pages(
    scores: tl.tensor,  # [rows, keys]
    scale: tl.tensor,
    notes: tl.tuple,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """Write each page's highest score, for the rows of the tile's last query."""
    page_scores, first_row, table, block, end = notes
    PAGES: tl.constexpr = scores.shape[1] // PAGE_SIZE
    tops = tl.max(scores.reshape(scores.shape[0], PAGES, PAGE_SIZE), 2) * scale
    logical, last = tl.arange(0, PAGES) + block * PAGES, (end - 1) // PAGE_SIZE
    pages = tl.load(table + tl.minimum(logical, last))
    heads = tl.arange(0, scores.shape[0]) - first_row
    mask = ((heads >= 0) & (heads < GROUP))[:, None] & (logical <= last)[None, :]
    tl.store(page_scores + (pages[None, :] * HEADS + heads[:, None]), tops, mask)


@triton.jit
def attend_block(
    state: tl.tuple,  # each row's running max, softmax denominator and accumulator
    q: tl.tensor,  # [rows, BLOCK_D]
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    starts: tl.tensor,  # [keys] int64: the offset of each key and value in its cache
    visible: tl.tensor,  # [rows, keys], or None if every key is visible
    scale: tl.tensor,
    notes: tl.tuple,  # for `note_pages`
    noting: tl.tensor,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    PACKED: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tuple:
    """Add one block of keys to the online softmax. The running max is in log2 units."""
    row_max, row_sum, acc = state
    KEYS: tl.constexpr = starts.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    k = load_block(key_cache, starts, HEAD_DIM // PACKED, BLOCK_D // PACKED)
    v = load_block(value_cache, starts, HEAD_DIM // PACKED, BLOCK_D // PACKED)
    if PACKED > 1:
        k = widen_words(k, q.dtype, FP8).reshape(KEYS, BLOCK_D)
        v = widen_words(v, q.dtype, FP8)
        # Ordering V's columns by byte and then by word lets V go through shared memory as whole
        # words. Chips with the "fn" format transpose as they read shared memory, which is cheaper.
        v = (v if FP8 == "fn" else v.permute(0, 2, 3, 1)).reshape(KEYS, BLOCK_D)
    else:
        k, v = widen(k, q.dtype, FP8), widen(v, q.dtype, FP8)

    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if notes[0] is not None:  # noqa: SIM102 (the first is known when it compiles)
        if noting:
            seen = scores if visible is None else tl.where(visible, scores, float("-inf"))
            note_pages(seen, scale, notes, HEADS, GROUP, PAGE_SIZE)
    if SOFTCAP > 0:
        scores, scale = 2 * tl.sigmoid(scores * (scale * (2 / SOFTCAP))) - 1, SOFTCAP
    scale *= LOG2_E
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    HEADROOM: tl.constexpr = FLOAT16_HEADROOM if q.dtype == tl.float16 else 0
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale - HEADROOM)
    weights = tl.exp2(scores * scale - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    acc *= rescale[:, None]
    acc = tl.dot(round_weights(weights, v.dtype), v, acc, input_precision="ieee")
    return new_max, row_sum * rescale + tl.sum(weights, 1), acc


@triton.jit
def attend_keys(
    q: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    page_scores: tl.tensor,
    noting: tl.tensor,
    scale: tl.tensor,
    kv_head: tl.tensor,
    queries: tl.tensor,
    position: tl.tensor,
    first_position: tl.tensor,
    length: tl.tensor,
    skipped: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    MAY_SPLIT: tl.constexpr,
    HAS_EDGES: tl.constexpr,
    MASK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # [rows, BLOCK_D] and [rows], float32
    """Attend from `queries` tokens, of which the first is at `position`, to one split of the keys.

    Return the result and its log-sum-exp (base 2). All of the slot's queries, of which these may be
    some, are from `first_position` to `length`. The first `skipped` keys are left out. A row of `q`
    is one head of one query, so each key is read once for the whole GQA group.
    """
    ROWS: tl.constexpr = q.shape[0]
    BLOCK_D: tl.constexpr = q.shape[1]
    PACKED: tl.constexpr = 4 if key_cache.dtype.element_ty == tl.int32 else 1
    GAIN: tl.constexpr = 2 if FP8 == "fnuz" else 1  # fnuz reads the cache at half its value
    KEY_STRIDE: tl.constexpr = HEAD_DIM // PACKED
    PAGES: tl.constexpr = BLOCK_N // PAGE_SIZE
    key_cache += kv_head * (PAGE_SIZE * KEY_STRIDE)
    value_cache += kv_head * (PAGE_SIZE * KEY_STRIDE)

    rows, lanes = tl.arange(0, ROWS), tl.arange(0, BLOCK_N)
    q_index, heads = tl.minimum(rows // GROUP, queries - 1), kv_head * GROUP + rows % GROUP
    if page_scores is not None:
        page_scores += kv_head * GROUP
    if PACKED > 1 and FP8 == "" and q.dtype == tl.bfloat16:
        # Without FP8 instructions, converting FP8 to float16 is far cheaper than to bfloat16.
        q = tl.clamp(q.to(tl.float32), -65504.0, 65504.0, tl.PropagateNan.ALL).to(tl.float16)

    end = length if MASK == BLOCK_MASK else position + queries
    begin = skipped
    if WINDOW:
        begin = tl.maximum((position + 1 if MASK == CAUSAL else first_position) - WINDOW, skipped)
    first, last = begin // BLOCK_N, tl.cdiv(end, BLOCK_N)
    if MAY_SPLIT:
        blocks = last - first
        first, last = first + blocks * split // splits, first + blocks * (split + 1) // splits
    # Blocks `low` to `high` are visible to every row, so only the others need their scores masked.
    low = (
        tl.cdiv(tl.maximum(end - WINDOW, 0) if MASK == CAUSAL else begin, BLOCK_N) if WINDOW else 0
    )
    low = tl.minimum(tl.maximum(low, first), last)
    high = (end if MASK == BLOCK_MASK else position + 1) // BLOCK_N
    high = tl.minimum(tl.maximum(high, low), last)

    # The running max starts finite, so that a fully masked block doesn't give a row NaN.
    row_max, row_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        HEADROOM: tl.constexpr = FLOAT16_HEADROOM if q.dtype == tl.float16 else 0
        row_max = tl.where(split == 0, tl.load(sinks + heads) * LOG2_E - HEADROOM, row_max)
        row_sum += tl.where(split == 0, 2.0**HEADROOM, 0.0)
    state = (row_max, row_sum, tl.zeros((ROWS, BLOCK_D), tl.float32))

    # KV loads have no mask, which on AMD would be a branch. Page numbers are loaded a block ahead.
    prefetched = load_pages(table, low, high, PAGES)
    for block in range(low, high):
        pages, prefetched = prefetched, load_pages(table, block + 1, high, PAGES)
        starts = tl.zeros((BLOCK_N,), tl.int64)
        for i in tl.static_range(PAGES):
            starts = tl.where(lanes // PAGE_SIZE == i, pages[i].to(tl.int64) * PAGE_STRIDE, starts)
        state = attend_block(
            state, q, key_cache, value_cache, starts + lanes % PAGE_SIZE * KEY_STRIDE, None,
            scale * GAIN, (page_scores, (queries - 1) * GROUP, table, block, end), noting,
            SOFTCAP, FP8, PACKED, HEAD_DIM, KV_HEADS * GROUP, GROUP, PAGE_SIZE,
        )  # fmt: skip
    for edge in tl.range(
        first if HAS_EDGES else 0, last - (high - low) if HAS_EDGES else 0, num_stages=1
    ):
        block = tl.where(edge < low, edge, edge + high - low)
        keys = block * BLOCK_N + lanes
        distance = (position + q_index)[:, None] - keys[None, :]
        if MASK == CAUSAL:
            visible = (distance >= 0) & (distance < WINDOW) if WINDOW else distance >= 0
        else:
            visible = (keys >= begin)[None, :] & (keys < end)[None, :]
            visible &= (distance >= 0) | (MASK == BLOCK_MASK)
        # KV slots outside [begin, end) may hold NaN, so a valid key is read instead, and masked.
        keys = tl.minimum(tl.maximum(keys, begin), end - 1)
        starts = tl.load(table + keys // PAGE_SIZE).to(tl.int64) * PAGE_STRIDE
        state = attend_block(
            state, q, key_cache, value_cache, starts + keys % PAGE_SIZE * KEY_STRIDE, visible,
            scale * GAIN, (page_scores, (queries - 1) * GROUP, table, block, end), noting,
            SOFTCAP, FP8, PACKED, HEAD_DIM, KV_HEADS * GROUP, GROUP, PAGE_SIZE,
        )  # fmt: skip

    row_max, row_sum, acc = state
    row_sum = tl.maximum(row_sum, 1e-30, tl.PropagateNan.ALL)
    acc *= (GAIN / row_sum)[:, None]
    if PACKED > 1 and FP8 != "fn":
        acc = acc.reshape(ROWS, PACKED, BLOCK_D // PACKED).permute(0, 2, 1)
        acc = acc.reshape(ROWS, BLOCK_D)
    return acc, row_max + tl.log2(row_sum)


@triton.jit
def merge_prefix(
    acc: tl.tensor,  # [rows, BLOCK_D]
    row_lse: tl.tensor,  # [rows]
    prefix: tl.tuple,
    q_index: tl.tensor,  # [rows]
    heads: tl.tensor,  # [rows]
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Merge in what prefix_triton.py computed for these queries, by log-sum-exp."""
    partials, lse, place, stride, splits = prefix
    dims = tl.arange(0, acc.shape[1])
    for split in tl.range(0, splits, num_stages=1):
        sources = ((place + q_index) * stride + split).to(tl.int64) * HEADS + heads
        other = tl.load(lse + sources)
        top = tl.maximum(row_lse, other)
        ours, theirs = tl.exp2(row_lse - top), tl.exp2(other - top)
        part = load_rows(partials + sources[:, None] * HEAD_DIM + dims[None, :], HEAD_DIM)
        acc += (part - acc) * (theirs / (ours + theirs))[:, None]
        row_lse = top + tl.log2(ours + theirs)
    return acc, row_lse


@triton.jit
def attend_tile(
    output: tl.tensor,
    partials: tl.tensor,
    lse: tl.tensor,
    query: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    table: tl.tensor,
    sinks: tl.tensor,
    page_scores: tl.tensor,
    noting: tl.tensor,
    prefix: tl.tuple,  # for `merge_prefix`
    query_token_stride: tl.tensor,
    query_head_stride: tl.tensor,
    scale: tl.tensor,
    kv_head: tl.tensor,
    token: tl.tensor,
    queries: tl.tensor,
    position: tl.tensor,
    first_position: tl.tensor,
    length: tl.tensor,
    skipped: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    MAY_SPLIT: tl.constexpr,
    MASK: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    FP8: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Run `attend_keys` for one slot's queries, of which the first is the batch's token `token`.

    A split writes its result to `partials` and `lse`. An unsplit tile writes `output`.
    """
    rows, dims = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)
    # Unused rows repeat the last query, so that the load needs no mask.
    q_index, heads = tl.minimum(rows // GROUP, queries - 1), kv_head * GROUP + rows % GROUP
    query += token.to(tl.int64) * query_token_stride
    sources = q_index * query_token_stride + heads * query_head_stride
    q = load_rows(query + sources[:, None] + dims[None, :], HEAD_DIM)
    acc, row_lse = attend_keys(
        q, key_cache, value_cache, table, sinks, page_scores, noting, scale,
        kv_head, queries, position, first_position, length, skipped, split, splits,
        MAY_SPLIT, True, MASK, WINDOW, SOFTCAP, FP8, KV_HEADS, GROUP, PAGE_SIZE, PAGE_STRIDE,
        HEAD_DIM, BLOCK_N,
    )  # fmt: skip
    if prefix[0] is not None:
        acc, row_lse = merge_prefix(
            acc, row_lse, prefix, q_index, heads, KV_HEADS * GROUP, HEAD_DIM
        )
    real = rows < queries * GROUP
    mask = real[:, None] & (dims < HEAD_DIM)[None, :]
    if MAY_SPLIT and splits > 1:
        tl.store(partials + rows[:, None] * HEAD_DIM + dims[None, :], acc, mask)
        tl.store(lse + rows, row_lse, real)
    else:
        output += token.to(tl.int64) * (KV_HEADS * GROUP * HEAD_DIM)
        targets = (q_index * (KV_HEADS * GROUP) + heads) * HEAD_DIM
        tl.store(output + targets[:, None] + dims[None, :], acc, mask)
