"""Small kernels for test_emulator.py, and the functions that launch them in its child process."""

import ctypes
import mmap

import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from batchgen_kernels.emulator import Emulator


@triton.jit
def copy(x, out, count, start=0, BLOCK: tl.constexpr = 256):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + start + at, at < count).to(out.dtype.element_ty), at < count)


@triton.jit
def matmul(a, b, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, BLOCK_K)
    total = tl.zeros((M, N), out.dtype.element_ty)
    for start in range(0, K, BLOCK_K):
        x, y = tl.load(a + m * K + start + k[None, :]), tl.load(b + (start + k[:, None]) * N + n)
        total = tl.dot(x, y, total, out_dtype=out.dtype.element_ty)
    tl.store(out + m * N + n, total)


@triton.jit
def mx_matmul(a, a_scales, b, b_scales, out, FORMAT: tl.constexpr, N: tl.constexpr):
    """[N, 128] in FORMAT times [N, 128] in FP4, transposed. bfloat16 has no scales."""
    rows, width = tl.arange(0, N)[:, None], 64 if FORMAT == "e2m1" else 128
    x = tl.load(a + rows * width + tl.arange(0, 64 if FORMAT == "e2m1" else 128)[None, :])
    y = tl.load(b + tl.arange(0, N)[None, :] * 64 + tl.arange(0, 64)[:, None])
    blocks = rows * 4 + tl.arange(0, 4)[None, :]
    x_scales = None if a_scales is None else tl.load(a_scales + blocks)
    total = tl.dot_scaled(x, x_scales, FORMAT, y, tl.load(b_scales + blocks), "e2m1")
    tl.store(out + rows * N + tl.arange(0, N)[None, :], total)


@triton.jit
def softmax(x, out, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + at, weights / tl.sum(weights))


@triton.jit
def rank(x, out, N: tl.constexpr):
    at = tl.arange(0, N)
    values = tl.load(x + at)
    tl.store(out + at, tl.histogram(values, N))
    tl.store(out + N + at, tl.gather(values, values, 0))
    tl.store(out + 2 * N + at, tl.sort(values))
    tl.store(out + 3 * N + at, tl.cumsum(values))


@triton.jit
def scatter(x, bins, out, olds, tickets, N: tl.constexpr, BINS: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    values, to = tl.load(x + at), tl.load(bins + at)
    tl.atomic_add(out + to, values, sem="relaxed")
    # Where the old value is unused, Triton combines a wave's lanes first, and as if unsigned.
    tl.store(olds + at, tl.atomic_min(out + BINS + to, values))
    tl.store(olds + 256 + at, tl.atomic_max(out + 2 * BINS + to, values, sem="relaxed"))
    tl.atomic_or(out + 3 * BINS + to, values, sem="relaxed")
    tl.store(tickets + at, tl.atomic_add(out + 4 * BINS + to, 1, sem="relaxed"))
    # Triton 3.6 can't compile an exchange as a buffer instruction. This scope rules that out.
    tl.store(x + at, tl.atomic_xchg(bins + at, values, sem="relaxed", scope="sys"))


@triton.jit
def record_order(last):
    tl.store(last, tl.program_id(0))


@triton.jit
def echo(out, wide, flag, nested, absent, real, default=-7):
    tl.store(out, wide)
    tl.store(out + 1, flag)
    tl.store(out + 2, nested[0] + tl.load(nested[1][0]) * nested[1][1] + nested[2])
    tl.store(out + 3, absent is None)
    tl.store(out + 4, real * 4)
    tl.store(out + 5, default * tl.num_programs(1))


@triton.jit
def assemble(x, out, CODE: tl.constexpr):
    at = tl.arange(0, 64)
    sources = [tl.load(x + at), tl.load(x + 64 + at), tl.load(x + 128 + at)]
    tl.store(out + at, tl.inline_asm_elementwise(CODE, "=&v,v,v,v", sources, tl.int32, True, 1))


def launch(emulator, name, grid, *arguments, **options):
    """`emulator` is a target, or all of Emulator's arguments. Returns what it recorded."""
    emulator = Emulator(emulator) if isinstance(emulator, str) else Emulator(**emulator)
    with emulator:
        globals()[name][grid](*arguments, **options)
    return {
        "counts": emulator.take_counts(),
        "counts again": emulator.take_counts(),
        "reads": [emulator.reads(x) for x in arguments if isinstance(x, torch.Tensor)],
        "launches": emulator.launches,
        "compiled": emulator.compiled,
    }


def copy_from_the_end_of_a_huge_tensor(target):
    """Returns the copy, and the kernel. A read of any page but the last would kill the process."""
    size, out = 2**32 + mmap.PAGESIZE, torch.zeros(256, dtype=torch.uint8)
    x = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
    x[-256:] = torch.arange(256)
    no_access = ctypes.CDLL(None).mprotect(ctypes.c_void_p(x.data_ptr()), ctypes.c_size_t(2**32), 0)
    assert no_access == 0
    with Emulator(target) as emulator:
        copy[(1,)](x, out, 256, size - 256)
    return out, emulator.compiled[0]


def triton_is_restored_after_an_error():
    before = triton.runtime.driver._active, JITFunction.run
    try:
        with Emulator("gfx942"):
            assert JITFunction.run is not before[1]
            raise KeyError
    except KeyError:
        return (triton.runtime.driver._active, JITFunction.run) == before
