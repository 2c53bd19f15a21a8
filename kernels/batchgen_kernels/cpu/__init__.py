"""C kernels for the operations whose references are too slow on a CPU.

Each falls back to its reference if it can't be compiled, or doesn't support the dtype or shape.
"""

import ctypes
import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from batchgen_kernels import REFERENCE, Kernels, sparse_kv
from batchgen_kernels.attention import PAGE_SIZE, Mask, PageScores, by_head
from batchgen_kernels.cpu.compiler import call, compile_library
from batchgen_kernels.cpu.sampling import logprobs, sample, sample_draft
from batchgen_kernels.delta_rule import LOG, NORM_EPS, DeltaState
from batchgen_kernels.layers import PLAIN_HEADS, HeadLayout, Sandwich, Update
from batchgen_kernels.ngrams import LONGEST_MATCH, LOOKUP_WON, RANKED_MATCH, TABLE_WON
from batchgen_kernels.routing import combine


def _library(source: str, dtype: torch.dtype, **constants: int) -> ctypes.CDLL | None:
    if dtype not in (torch.float32, torch.bfloat16) or constants.get("HEAD_DIM", 0) % 4:
        return None
    stored = {"BFLOAT16": dtype == torch.bfloat16, "PAGE_SIZE": PAGE_SIZE}
    return compile_library(source, **stored, **constants)


def allocate_kv(
    pages: int, kv_heads: int, head_dim: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """As the reference, but each page of keys is transposed in memory, as attention.c reads it."""
    size = 2 * math.prod((pages, kv_heads, PAGE_SIZE, head_dim, dtype.itemsize))
    # An anonymous mapping takes no memory until it is written, whatever malloc's settings are.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    keys, values = torch.frombuffer(memory, dtype=dtype).view(2, pages, kv_heads, -1)
    keys = keys.unflatten(2, (head_dim, PAGE_SIZE)).transpose(2, 3)
    return keys, values.unflatten(2, (PAGE_SIZE, head_dim))


def write_kv(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    tokens, kv_heads, head_dim = key.shape
    library = _library("kv_cache.c", key_cache.dtype, HEAD_DIM=head_dim)
    if library is None:
        return REFERENCE.write_kv(key, value, key_cache, value_cache, slot_mapping)
    assert key.stride(2) == value.stride(2) == key_cache.stride(2) == 1
    assert slot_mapping.dtype == torch.int64
    sizes = (tokens, kv_heads, *key.stride()[:2], *value.stride()[:2], key_cache.stride(0))
    call(library, "write_kv", key, value, key_cache, value_cache, slot_mapping, *sizes)


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_start: Tensor,
    context: Tensor,
    scale: float,
    window: int = 0,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
    schedules: object = None,
    mask: Mask = Mask.CAUSAL,
    page_scores: PageScores | None = None,
) -> Tensor:
    _, heads, head_dim = query.shape
    kv_heads = key_cache.shape[1]
    tensors = (query, key_cache, value_cache, page_table, query_start, context)
    library = _library("attention.c", key_cache.dtype, HEAD_DIM=head_dim, GROUP=heads // kv_heads)
    if library is None:
        options = (window, softcap, sinks, None, mask, page_scores)
        return REFERENCE.paged_attention(*tensors, scale, *options)
    assert query.stride(2) == key_cache.stride(2) == 1
    assert page_table.dtype == query_start.dtype == context.dtype == torch.int32
    output = query.new_zeros(query.shape)
    strides = (*query.stride()[:2], *by_head(page_table, key_cache).stride()[:2])
    sizes = (*(page_scores or (None, None)), len(context), kv_heads, *strides, key_cache.stride(0))
    settings = (float(scale), window, float(softcap), sinks, int(mask), torch.get_num_threads())
    call(library, "paged_attention", output, *tensors, *sizes, *settings)
    return output


def choose_pages(
    scores: Tensor,
    page_table: Tensor,
    first: Tensor,
    going: Tensor,
    percent: Tensor,
    kept: sparse_kv.KeptPages,
) -> None:
    names = ("RECENT_PAGES", "FEWEST_PAGES", "LEVELS", "LEVELS_PER_NAT")
    constants = {name: getattr(sparse_kv, name) for name in names}
    group = scores.shape[2] // kept.tables.shape[2]
    if (library := _library("sparse_kv.c", scores.dtype, GROUP=group, **constants)) is None:
        return REFERENCE.choose_pages(scores, page_table, first, going, percent, kept)
    assert page_table.is_contiguous() and first.dtype == going.dtype == torch.int32
    tensors = (kept.tables, kept.skipped, scores, page_table, first, going, percent)
    sizes = (*kept.tables.shape, kept.most, scores.stride(0), page_table.shape[1])
    call(library, "choose_pages", *tensors, *sizes)


def restrict(logits: Tensor, allowed: Tensor) -> None:
    if (library := _library("logits_processors.c", logits.dtype)) is None:
        return REFERENCE.restrict(logits, allowed)
    assert logits.stride(1) == 1 and allowed.dtype == torch.int32
    sizes = (*logits.shape, logits.stride(0), allowed.stride(0))
    call(library, "restrict_logits", logits, allowed, *sizes)


def _ngram_library() -> ctypes.CDLL | None:
    return compile_library(
        "ngrams.c",
        RANKED_MATCH=RANKED_MATCH,
        LONGEST_MATCH=LONGEST_MATCH,
        LOOKUP_WON=LOOKUP_WON,
        TABLE_WON=TABLE_WON,
    )


def lookup(tokens: Tensor, length: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if (library := _ngram_library()) is None:
        return REFERENCE.lookup(tokens, length, count)
    assert length.dtype == torch.int32
    drafts, match = tokens.new_zeros((len(length), count)), torch.zeros_like(length)
    call(library, "lookup", drafts, match, tokens, length, len(length), tokens.stride(0), count)
    return drafts, match


def learn(table: Tensor, tokens: Tensor, length: Tensor, counts: Tensor) -> None:
    if (library := _ngram_library()) is None:
        return REFERENCE.learn(table, tokens, length, counts)
    assert length.dtype == counts.dtype == torch.int32 and counts.is_contiguous()
    call(library, "learn", table, tokens, length, counts, len(length), tokens.stride(0), len(table))


def guess(
    table: Tensor, tokens: Tensor, length: Tensor, copied: Tensor, match: Tensor, chance: Tensor
) -> tuple[Tensor, Tensor]:
    tensors = (table, tokens, length, copied, match, chance)
    if (library := _ngram_library()) is None:
        return REFERENCE.guess(*tensors)
    assert length.dtype == torch.int32
    drafts, buckets = torch.zeros_like(copied), torch.zeros_like(copied)
    sizes = (len(length), tokens.stride(0), len(table), copied.shape[1])
    call(library, "guess", drafts, buckets, *tensors, *sizes)
    return drafts, buckets


def _layers(dtype: torch.dtype, gains: Tensor | None, **constants: int) -> ctypes.CDLL | None:
    """`gains` is the weight of a norm."""
    return _library(
        "layers.c", dtype, WIDE_GAINS=gains is not None and gains.dtype != dtype, **constants
    )


def add_norm(
    update: Update | None, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if (library := _layers(residual.dtype, weight)) is None:
        return REFERENCE.add_norm(update, residual, weight, eps)
    inner, own_weight, scale = update if isinstance(update, Sandwich) else (update, None, None)
    added = None if inner is None else combine(inner)
    assert residual.stride(1) == 1 and (added is None or added.is_contiguous())
    assert own_weight is None or own_weight.dtype == weight.dtype
    normed = residual.new_empty(residual.shape)
    stream = residual if added is None else torch.empty_like(added)
    tensors = (normed, stream, added, residual, weight, own_weight, scale)
    call(library, "add_norm", *tensors, *residual.shape, residual.stride(0), float(eps))
    return normed, stream


def silu_mul(gate_up: Tensor, limit: float = 0.0, slope: float = 1.0, cubic: float = 0.0) -> Tensor:
    if limit or (library := _layers(gate_up.dtype, None)) is None:
        return REFERENCE.silu_mul(gate_up, limit, slope, cubic)
    assert gate_up.is_contiguous()
    output = gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))
    call(library, "silu_mul", output, gate_up, *output.shape, float(slope), float(cubic))
    return output


def gate_heads(x: Tensor, gate: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    if (library := _layers(x.dtype, weight, HEAD_DIM=x.shape[2])) is None:
        return REFERENCE.gate_heads(x, gate, weight, eps)
    assert x.is_contiguous() and gate.stride(2) == 1
    output, sizes = torch.empty_like(x), (*x.shape[:2], *gate.stride()[:2])
    call(library, "gate_heads", output, x, gate, weight, *sizes, float(eps))
    return output


def rotate_and_store(
    qkv: Tensor,
    rotation: Tensor,
    norms: Tensor | None,
    eps: float,
    key_cache: Tensor | None,
    value_cache: Tensor | None,
    slot_mapping: Tensor,
    layout: HeadLayout = PLAIN_HEADS,
) -> Tensor:
    (tokens, all_heads, head_dim), caches = qkv.shape, (key_cache, value_cache)
    library = _layers((qkv if key_cache is None else key_cache).dtype, norms, HEAD_DIM=head_dim)
    if library is None:
        return REFERENCE.rotate_and_store(qkv, rotation, norms, eps, *caches, slot_mapping, layout)
    assert qkv.is_contiguous() and rotation.is_contiguous() and slot_mapping.dtype == torch.int64
    kv_heads, stride = (0, 0) if key_cache is None else (key_cache.shape[1], key_cache.stride(0))
    query = qkv.new_empty((tokens, layout.count_queries(all_heads, kv_heads), head_dim))
    tensors = (query, qkv, rotation, norms, *caches, slot_mapping)
    sizes = (*query.shape[:2], kv_heads, stride, rotation.shape[1] // 2, *layout)
    call(library, "rotate_and_store", *tensors, *sizes, float(eps))
    return query


def _delta_library(state: DeltaState) -> ctypes.CDLL | None:
    names = ("KEY_HEADS", "VALUE_HEADS", "KEY_DIM", "HEAD_DIM", "TAPS")
    sizes = dict(zip(names, state.shape, strict=True))
    return _library("delta_rule.c", state.keys.dtype, LOG=LOG, **sizes)


def _with_strides(state: DeltaState) -> list[Tensor | int]:
    return [item for tensor in state[:-1] for item in (tensor, tensor.stride(0))]


def fold_log(state: DeltaState, query_start: Tensor, context: Tensor) -> None:
    if (library := _delta_library(state)) is None:
        return REFERENCE.fold_log(state, query_start, context)
    assert query_start.dtype == context.dtype == torch.int32
    call(library, "fold_log", *_with_strides(state), query_start, context, len(context))


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: object = None,
) -> Tensor:
    if (library := _delta_library(state)) is None:
        return REFERENCE.causal_conv(x, weight, state, query_start, context)
    assert x.stride(1) == 1 and weight.is_contiguous()
    output, sizes = x.new_zeros(x.shape), (len(context), x.stride(0), state.inputs.stride(0))
    tensors = (output, x, weight, state.inputs, query_start, context)
    call(library, "causal_conv", *tensors, *sizes, NORM_EPS)
    return output


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    rates: Tensor,
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: object = None,
) -> Tensor:
    if (library := _delta_library(state)) is None:
        return REFERENCE.delta_rule(qkv, gates, rates, state, query_start, context)
    assert qkv.is_contiguous() and gates.is_contiguous() and rates.is_contiguous()
    output = qkv.new_zeros((len(qkv), state.shape.value_heads, state.shape.value_dim))
    layout = (query_start, context, len(context))
    call(library, "delta_rule", output, qkv, gates, rates, *_with_strides(state), *layout)
    return output


CPU_KERNELS = Kernels(
    name="C",
    allocate_kv=allocate_kv,
    write_kv=write_kv,
    paged_attention=paged_attention,
    choose_pages=choose_pages,
    restrict=restrict,
    sample=sample,
    sample_draft=sample_draft,
    logprobs=logprobs,
    lookup=lookup,
    learn=learn,
    guess=guess,
    add_norm=add_norm,
    silu_mul=silu_mul,
    rotate_and_store=rotate_and_store,
    gate_heads=gate_heads,
    fold_log=fold_log,
    causal_conv=causal_conv,
    delta_rule=delta_rule,
)
