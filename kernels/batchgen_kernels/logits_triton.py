"""How the sampler's Triton kernels read a logit row: in blocks of 256, with 16-byte loads."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from batchgen_kernels import sampling
from batchgen_kernels.chips import Chip

VOCAB_BLOCK = tl.constexpr(sampling.VOCAB_BLOCK)
LOG2_E = tl.constexpr(1.4426950408889634)
LOAD_BYTES = 16

# How many low bits are always zero when a value of each dtype is converted to float32.
SPARE_BITS = {torch.bfloat16: 16, torch.float16: 13, torch.float32: 0}


class Config(NamedTuple):
    block: int  # logits that a program loads at once in its pass over the whole row
    warps: int


def configs_for(chip: Chip) -> list[Config]:
    """More warps finish a row sooner, but every warp repeats the work that is not divided."""
    # An NVIDIA warp has half the lanes, so twice as many keep the registers per lane the same.
    factor = 2 if chip.name.startswith("sm_") else 1
    # With fewer than 32 logits for each lane, the loads would be narrower than 16 bytes.
    sizes = ((8192, 4), (16384, 8), (4096, 2))
    return [Config(block, warps * factor) for block, warps in sizes]


class Layout(NamedTuple):
    """The compile-time description of the logit rows."""

    vocab: int
    vector: int  # logits in one load. The rows' stride is a multiple of it
    readable: int  # `vocab`, rounded up to whole loads
    blocks: int
    padded_blocks: int  # `blocks`, rounded up to a power of two
    tile: int  # blocks that are loaded at once in a pass over the whole row
    spare_bits: int


def layout_of(logits: Tensor, config: Config) -> Layout:
    rows, vocab = logits.shape
    assert logits.stride(1) == 1
    vector = LOAD_BYTES // logits.itemsize
    # A row's last load may reach past the vocabulary, so even the last row must have padding.
    end = logits.storage_offset() + (rows - 1) * logits.stride(0) + vocab + -vocab % vector
    if logits.stride(0) % vector or end * logits.itemsize > logits.untyped_storage().nbytes():
        vector = 1
    blocks = triton.cdiv(vocab, sampling.VOCAB_BLOCK)
    padded = max(triton.next_power_of_2(blocks), 2)
    tile = min(config.block // sampling.VOCAB_BLOCK, padded)
    readable = vocab + -vocab % vector
    return Layout(vocab, vector, readable, blocks, padded, tile, SPARE_BITS[logits.dtype])


@triton.jit
def load_part(
    row: tl.tensor,
    starts: tl.tensor,  # [tile]
    WIDTH: tl.constexpr,
    MASKED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # [tile, WIDTH] float32
    within = tl.arange(0, WIDTH)[None, :]
    columns = starts[:, None] + within
    if MASKED:
        # Mask by whole loads. A mask that changed within one would split it into scalar loads.
        x = tl.load(row + columns, columns < LAYOUT.readable).to(tl.float32)
        x = tl.where(columns < LAYOUT.vocab, x, float("-inf"))
    else:
        x = tl.load(row + columns).to(tl.float32)
    return x


@triton.jit
def load_blocks(
    row: tl.tensor,
    blocks: tl.tensor,  # [tile]
    PARTS: tl.constexpr,  # 2 or 4
    MASKED: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:  # [tile, 256 / PARTS, PARTS] float32
    """Load blocks of logits. If MASKED, columns past the vocabulary are minus infinity.

    Loading a block in parts gives each thread more of it, so its maximum or sum crosses fewer
    lanes. A single 3D load would not do that, because Triton 3.6 spreads the parts over lanes.
    """
    WIDTH: tl.constexpr = VOCAB_BLOCK // PARTS
    starts = blocks * VOCAB_BLOCK
    x = tl.join(
        load_part(row, starts, WIDTH, MASKED, LAYOUT),
        load_part(row, starts + WIDTH, WIDTH, MASKED, LAYOUT),
    )
    if PARTS == 4:
        rest = tl.join(
            load_part(row, starts + 2 * WIDTH, WIDTH, MASKED, LAYOUT),
            load_part(row, starts + 3 * WIDTH, WIDTH, MASKED, LAYOUT),
        )
        x = tl.reshape(tl.join(x, rest), (blocks.shape[0], WIDTH, PARTS))
    return x


@triton.jit
def load_columns(row: tl.tensor, columns: tl.tensor, real: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, real, other=float("-inf")).to(tl.float32)


@triton.jit
def weigh(x: tl.tensor, row_max: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return the weight exp((x - row_max) / temperature). `scale` is log2(e) / temperature."""
    return tl.exp2((x - row_max) * scale)


@triton.jit
def block_maxima(x: tl.tensor) -> tl.tensor:  # [tile, 1, 1]
    return tl.max(tl.max(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def block_sums(x: tl.tensor) -> tl.tensor:  # [tile, 1, 1]
    return tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def block_masses(x: tl.tensor, maxima: tl.tensor, scale: tl.tensor) -> tl.tensor:  # [tile, 1, 1]
    """Sum each block's weights, relative to that block's entry in `maxima`."""
    return block_sums(weigh(x, tl.where(maxima == float("-inf"), 0.0, maxima), scale))
