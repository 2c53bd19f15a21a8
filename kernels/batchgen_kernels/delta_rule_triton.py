"""The gated delta rule in Triton. delta_rule.py has its references, and delta_tile.py its algebra.

Decoding and verification read each checkpoint once, replay the log and add to it. Prompt chunks
take two kernels: one solves all tiles' systems in parallel, and one carries the state through them.
Those tiles are cut from the batch as it lies, so that they need no schedule.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import delta_rule as reference
from batchgen_kernels.chips import Chip
from batchgen_kernels.conv_triton import of_slot, token_owners
from batchgen_kernels.delta_rule import DeltaShape, DeltaState
from batchgen_kernels.delta_tile import dot, invert, load_block, load_gates, load_rows
from batchgen_kernels.launch_table import LaunchTable

LOG = tl.constexpr(reference.LOG)
# Triton would compile other code for states of under 2 GiB, such as those of the start-up check.
UNSPECIALIZED = [*DeltaState._fields[:-1], "query_start", "context", "slots", "tokens"]


class Blocks(NamedTuple):
    """One launch config."""

    columns: int  # of a head's state, at a time
    warps: int
    tile: int = reference.LOG  # tokens


def decode_configs(chip: Chip) -> list[Blocks]:
    warps = 1 if chip.is_amd else 2
    return [Blocks(32, 2 * warps), Blocks(64, 4), Blocks(16, warps), Blocks(128, 4 * warps)]


def prefill_configs(chip: Chip) -> list[Blocks]:
    """Narrow blocks give a single long prompt more programs, and wide ones read the keys less."""
    configs = [Blocks(32, 4, 32), Blocks(64, 4, 32), Blocks(16, 2, 32)]
    return configs + [Blocks(32, 4, 64)] * chip.is_amd


@triton.jit(do_not_specialize=UNSPECIALIZED)
def fold_log_kernel(
    checkpoint: tl.tensor,
    base: tl.tensor,
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    strides: tl.tuple,
    query_start: tl.tensor,
    context: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program folds the log of one value head of one slot, if it must."""
    slot, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    fed = tl.load(query_start + slot + 1) - tl.load(query_start + slot)
    first, own_base = tl.load(context + slot) - fed, of_slot(base, slot, strides[1]) + head
    logged = tl.where(first == 0, 0, first - tl.load(own_base))
    if (fed > 0) & ((first == 0) | (logged + fed > LOG)):
        if (first == 0) | (logged > 0):
            entries, dims = tl.arange(0, LOG), tl.arange(0, BLOCK_K)
            sums = of_slot(decays, slot, strides[4]) + head * LOG
            total = tl.load(sums + tl.maximum(logged - 1, 0))
            remaining, valid = tl.exp(total - tl.load(sums + entries))[:, None], entries < logged
            key_rows = (head // (VALUE_HEADS // KEY_HEADS) * LOG + entries) * KEY_DIM
            k = load_rows(of_slot(keys, slot, strides[2]), key_rows, dims, KEY_DIM)
            k = tl.trans(tl.where(valid[:, None], k, 0.0).to(k.dtype))
            matrix = of_slot(checkpoint, slot, strides[0]) + head * (KEY_DIM * VALUE_DIM)
            for left in range(0, VALUE_DIM, BLOCK_V):
                columns, rows = left + tl.arange(0, BLOCK_V), (head * LOG + entries) * VALUE_DIM
                u = load_rows(of_slot(updates, slot, strides[3]), rows, columns, VALUE_DIM)
                u = tl.where(valid[:, None], u * remaining, 0.0).to(k.dtype)
                pointers = matrix + dims[:, None] * VALUE_DIM + columns[None, :]
                s = load_block(pointers, dims, columns, KEY_DIM, VALUE_DIM) * tl.exp(total)
                s = tl.where(first == 0, 0.0, s) + dot(k, u)
                tl.store(pointers, s, (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :])
        tl.debug_barrier()
        tl.store(own_base, first + tl.where(fed > LOG, fed, 0))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def delta_decode_kernel(
    output: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    checkpoint: tl.tensor,
    base: tl.tensor,
    keys: tl.tensor,
    updates: tl.tensor,
    decays: tl.tensor,
    strides: tl.tuple,
    query_start: tl.tensor,
    context: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """One program runs one value head of one slot, whose log and new tokens make one tile."""
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    slot, head = tl.program_id(0) // VALUE_HEADS, tl.program_id(0) % VALUE_HEADS
    start = tl.load(query_start + slot)
    fed = tl.load(query_start + slot + 1) - start
    if (fed > 0) & (fed <= LOG):
        logged = tl.load(context + slot) - fed - tl.load(of_slot(base, slot, strides[1]) + head)
        entries, dims = tl.arange(0, LOG), tl.arange(0, BLOCK_K)
        old, new = entries < logged, (entries >= logged) & (entries < logged + fed)
        # The other rows repeat a new token, so that no load needs a mask.
        tokens = tl.minimum(tl.maximum(entries - logged, 0), fed - 1)
        qkv += start.to(tl.int64) * CHANNELS
        output += start.to(tl.int64) * (VALUE_HEADS * VALUE_DIM)

        strength, decay = load_gates(gates, rates, start + tokens, head, VALUE_HEADS)
        own_sums = of_slot(decays, slot, strides[4]) + head * LOG
        earlier = tl.load(own_sums + tl.maximum(tl.minimum(entries, logged - 1), 0))
        sums = tl.where(logged > 0, earlier, 0.0) + tl.cumsum(tl.where(new, decay, 0.0))
        rows, key_rows = tokens * CHANNELS + head // GROUP * KEY_DIM, head // GROUP * LOG + entries
        q = load_rows(qkv, rows, dims, KEY_DIM)
        own_keys = of_slot(keys, slot, strides[2])
        k = load_rows(qkv + KEY_HEADS * KEY_DIM, rows, dims, KEY_DIM)
        k = tl.where(old[:, None], load_rows(own_keys, key_rows * KEY_DIM, dims, KEY_DIM), k)
        tl.debug_barrier()
        tl.store(own_sums + entries, sums, new)
        if head % GROUP == 0:
            # The group's other programs use only the old entries.
            targets = own_keys + key_rows[:, None] * KEY_DIM + dims[None, :]
            tl.store(targets, k, new[:, None] & (dims < KEY_DIM)[None, :])

        after = entries[:, None] - entries[None, :]
        between = tl.exp(tl.where(after >= 0, sums[:, None] - sums[None, :], float("-inf")))
        reading = between * dot(q, tl.trans(k))
        # An old row's update is known, so its equation is that of the identity.
        lower = strength[:, None] * between * dot(k, tl.trans(k))
        lower = tl.where(new[:, None] & (after > 0), lower, 0.0)
        solver = invert(lower, "ieee") if fed > 1 else tl.where(after == 0, 1.0, -lower)
        solver *= tl.where(new, strength, 1.0)[None, :]

        kept = tl.exp(sums)[:, None]
        matrix = of_slot(checkpoint, slot, strides[0]) + head * (KEY_DIM * VALUE_DIM)
        own_updates, update_rows = of_slot(updates, slot, strides[3]), head * LOG + entries
        for left in range(0, VALUE_DIM, BLOCK_V):
            columns = left + tl.arange(0, BLOCK_V)
            pointers = matrix + dims[:, None] * VALUE_DIM + columns[None, :]
            s = load_block(pointers, dims, columns, KEY_DIM, VALUE_DIM).to(k.dtype)
            value_rows = tokens * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
            v = load_rows(qkv, value_rows, columns, VALUE_DIM)
            known = load_rows(own_updates, update_rows * VALUE_DIM, columns, VALUE_DIM)
            u = dot(solver, tl.where(old[:, None], known.to(tl.float32), v - kept * dot(k, s)))
            result = (kept * dot(q, s) + dot(reading, u)) * KEY_DIM**-0.5
            mask = new[:, None] & (columns < VALUE_DIM)[None, :]
            tl.store(own_updates + update_rows[:, None] * VALUE_DIM + columns[None, :], u, mask)
            targets = (tokens * VALUE_HEADS + head)[:, None] * VALUE_DIM + columns[None, :]
            tl.store(output + targets, result, mask)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def delta_solve_kernel(
    solvers: tl.tensor,
    readings: tl.tensor,
    decay_sums: tl.tensor,
    qkv: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    owners: tl.tensor,
    query_start: tl.tensor,
    slots: tl.tensor,
    tokens: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One program does all that needs no state, for one value head of one tile of the batch."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    tile, head, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, TILE)
    indices = tl.minimum(tile * TILE + lanes, tokens - 1)
    owner = tl.load(owners + indices)
    fed = tl.load(query_start + tl.minimum(owner + 1, slots)) - tl.load(query_start + owner)
    if tl.max(fed) > LOG:
        after = lanes[:, None] - lanes[None, :]
        sees = (owner[:, None] == owner[None, :]) & (after >= 0)
        strength, decay = load_gates(gates, rates, indices, head, VALUE_HEADS)
        sums = tl.sum(tl.where(sees, decay[None, :], 0.0), 1)
        between = tl.exp(sums[:, None] - sums[None, :])
        rows = indices.to(tl.int64) * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
        q = load_rows(qkv, rows, tl.arange(0, BLOCK_K), KEY_DIM)
        k = load_rows(qkv + KEY_HEADS * KEY_DIM, rows, tl.arange(0, BLOCK_K), KEY_DIM)
        lower = strength[:, None] * between * dot(k, tl.trans(k))
        # The products in `invert` would spread one request's NaN to the others in the tile.
        lower = tl.where(sees & (after > 0) & (lower == lower), lower, 0.0)
        own = (tile * VALUE_HEADS + head).to(tl.int64) * TILE + lanes
        targets = own[:, None] * TILE + lanes[None, :]
        tl.store(readings + targets, tl.where(sees, between * dot(q, tl.trans(k)), 0.0))
        tl.store(decay_sums + own, sums)
        # This comes last, when q and k no longer take registers.
        tl.store(
            solvers + targets, tl.where(sees, invert(lower, PRECISION) * strength[None, :], 0.0)
        )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def delta_scan_kernel(
    output: tl.tensor,
    solvers: tl.tensor,
    readings: tl.tensor,
    decay_sums: tl.tensor,
    qkv: tl.tensor,
    checkpoint: tl.tensor,
    checkpoint_stride: tl.tensor,
    owners: tl.tensor,
    query_start: tl.tensor,
    slots: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program carries BLOCK_V columns of one head's state through one slot's tiles.

    Its slot is the one that begins within its LOG tokens of the batch and goes on past them.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + VALUE_HEADS * VALUE_DIM
    cell, head = tl.program_id(0) * LOG, tl.program_id(1)
    slot = tl.load(owners + cell + LOG - 1)
    start, stop = tl.load(query_start + slot), tl.load(query_start + tl.minimum(slot + 1, slots))
    if (start >= cell) & (stop - start > LOG):
        lanes, dims = tl.arange(0, TILE), tl.arange(0, BLOCK_K)
        columns = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
        matrix = of_slot(checkpoint, slot, checkpoint_stride) + head * (KEY_DIM * VALUE_DIM)
        pointers = matrix + dims[:, None] * VALUE_DIM + columns[None, :]
        state = load_block(pointers, dims, columns, KEY_DIM, VALUE_DIM)
        for tile in range(start // TILE, tl.cdiv(stop, TILE)):
            # Another slot's rows repeat one of this slot's, and count for nothing.
            indices = tl.minimum(tl.maximum(tile * TILE + lanes, start), stop - 1)
            real, within = (indices == tile * TILE + lanes)[:, None], indices - tile * TILE
            own = tl.cast(tile * VALUE_HEADS + head, tl.int64) * TILE
            sums = tl.load(decay_sums + own + within)[:, None]
            total = tl.load(decay_sums + own + tl.minimum(stop - 1 - tile * TILE, TILE - 1))
            solver = load_rows(solvers + own * TILE, within * TILE, lanes, TILE)
            reading = load_rows(readings + own * TILE, within * TILE, lanes, TILE)
            source = qkv + tl.cast(tile, tl.int64) * (TILE * CHANNELS)
            rows = within * CHANNELS + head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM
            q = load_rows(source, rows, dims, KEY_DIM)
            k = load_rows(source + KEY_HEADS * KEY_DIM, rows, dims, KEY_DIM)
            rows = within * CHANNELS + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM
            v, s = load_rows(source, rows, columns, VALUE_DIM), state.to(k.dtype)

            u = dot(solver, (v - tl.exp(sums) * dot(k, s)).to(k.dtype))
            result = (tl.exp(sums) * dot(q, s) + dot(reading, u.to(k.dtype))) * KEY_DIM**-0.5
            targets = (indices.to(tl.int64) * VALUE_HEADS + head)[:, None] * VALUE_DIM
            tl.store(output + targets + columns, result, real & (columns < VALUE_DIM)[None, :])
            remaining = tl.where(real, u * tl.exp(total - sums), 0.0).to(k.dtype)
            state = state * tl.exp(total) + dot(tl.trans(k), remaining)
        tl.store(pointers, state, (dims < KEY_DIM)[:, None] & (columns < VALUE_DIM)[None, :])


def _sizes(shape: DeltaShape, columns: int) -> tuple[int, ...]:
    """The kernels' constants from KEY_HEADS to BLOCK_V. A matrix instruction needs sides of 16."""
    block_k, block_v = (max(triton.next_power_of_2(size), 16) for size in shape[2:4])
    return (*shape[:4], block_k, min(block_v, columns))


def _arguments(state: DeltaState) -> tuple[Tensor | tuple[int, ...], ...]:
    return (*state[:-1], tuple(tensor.stride(0) for tensor in state[:-1]))


def fold_log(state: DeltaState, query_start: Tensor, context: Tensor) -> None:
    fold_log_kernel[(len(context) * state.shape.value_heads,)](
        *_arguments(state), query_start, context, *_sizes(state.shape, 64), num_stages=1
    )


def delta_rule(
    qkv: Tensor,
    gates: Tensor,
    rates: Tensor,
    state: DeltaState,
    query_start: Tensor,
    context: Tensor,
    schedules: dict[object, object] | None = None,
    *,
    launches: LaunchTable,
) -> Tensor:
    assert qkv.is_contiguous() and gates.is_contiguous() and rates.is_contiguous()
    shape, tokens, slots = state.shape, len(qkv), len(context)
    chip, heads = launches.chip(qkv.device), shape.value_heads
    case = f"{shape}, {str(qkv.dtype).removeprefix('torch.')}"
    decode = launches.pick(f"decode delta rule, {case}", decode_configs(chip))
    prefill = launches.pick(f"prefill delta rule, {case}", prefill_configs(chip))
    output = qkv.new_zeros((tokens, heads, shape.value_dim))
    delta_decode_kernel[(slots * heads,)](
        *(output, qkv, gates, rates, *_arguments(state), query_start, context),
        *_sizes(shape, decode.columns),
        num_warps=decode.warps,
        num_stages=1,
    )
    if tokens <= LOG.value:
        return output

    tiles, owners = triton.cdiv(tokens, prefill.tile), token_owners(query_start, tokens, schedules)
    solvers, readings = (qkv.new_empty((tiles, heads, prefill.tile**2)) for _ in range(2))
    solved = (solvers, readings, qkv.new_empty((tiles, heads, prefill.tile), dtype=torch.float32))
    *sizes, block_v = _sizes(shape, prefill.columns)
    delta_solve_kernel[(tiles, heads)](
        *(*solved, qkv, gates, rates, owners, query_start, slots, tokens, *sizes, prefill.tile),
        # NVIDIA's matrix unit has no float32, but three products in TF32 come close.
        PRECISION="tf32x3" if chip.name.startswith("sm_") else "ieee",
        num_warps=4 if chip.is_amd else 8,
    )
    delta_scan_kernel[(tokens // LOG.value, heads, triton.cdiv(shape.value_dim, block_v))](
        *(output, *solved, qkv, state.checkpoint, state.checkpoint.stride(0)),
        *(owners, query_start, slots, *sizes, block_v, prefill.tile),
        num_warps=prefill.warps,
        num_stages=1,
    )
    return output
