"""batchgen's kernels, as three interchangeable sets: Triton, C for CPUs, and the torch twins.

A twin is its kernel's specification and test oracle. Importing this package needs no Triton.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchgen_kernels.acceptance import accept
from batchgen_kernels.attention import paged_attention
from batchgen_kernels.kv_cache import allocate_kv, write_kv
from batchgen_kernels.layers import add_norm, rotate_and_store, silu_mul
from batchgen_kernels.lookup import lookup
from batchgen_kernels.ngrams import guess, learn
from batchgen_kernels.products import expert_product, product
from batchgen_kernels.shaping import penalize, restrict
from batchgen_kernels.verification import sample


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operation. The defaults are the twins."""

    name: str = "torch"
    allocate_kv: Callable[..., tuple[Tensor, Tensor]] = allocate_kv
    write_kv: Callable[..., None] = write_kv
    paged_attention: Callable[..., Tensor] = paged_attention
    penalize: Callable[..., Tensor] = penalize
    restrict: Callable[..., None] = restrict
    sample: Callable[..., Tensor] = sample
    accept: Callable[..., Tensor] = accept
    lookup: Callable[..., tuple[Tensor, Tensor]] = lookup
    learn: Callable[..., None] = learn
    guess: Callable[..., tuple[Tensor, Tensor]] = guess
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm
    silu_mul: Callable[..., Tensor] = silu_mul
    rotate_and_store: Callable[..., Tensor] = rotate_and_store
    product: Callable[..., Tensor] = product
    expert_product: Callable[..., Tensor] = expert_product
    # The dtype in which `product` wants FP8 weights on a device.
    fp8_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.uint8


TWINS = Kernels()


def triton_kernels() -> Kernels:
    """Import the Triton kernels. `TRITON_INTERPRET=1` counts only if it is set before this."""
    # Fused multiply-adds, which Triton 3.10 turns off by default and 3.9 warns about.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    from batchgen_kernels import (
        acceptance_triton,
        attention_triton,
        chips,
        kv_cache_triton,
        layers_triton,
        lookup_triton,
        ngrams_triton,
        products_triton,
        shaping_triton,
        verification_triton,
    )

    return Kernels(
        name="triton",
        write_kv=kv_cache_triton.write_kv,
        paged_attention=attention_triton.paged_attention,
        penalize=shaping_triton.penalize,
        restrict=shaping_triton.restrict,
        sample=verification_triton.sample,
        accept=acceptance_triton.accept,
        lookup=lookup_triton.lookup,
        learn=ngrams_triton.learn,
        guess=ngrams_triton.guess,
        add_norm=layers_triton.add_norm,
        silu_mul=layers_triton.silu_mul,
        rotate_and_store=layers_triton.rotate_and_store,
        product=products_triton.product,
        expert_product=products_triton.expert_product,
        fp8_dtype=lambda device: chips.chip_for(device).fp8,
    )
