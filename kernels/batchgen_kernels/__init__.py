"""batchgen's kernels, as three interchangeable sets: Triton, C for CPUs, and the torch twins.

A twin is its kernel's specification and test oracle. Importing this package needs no Triton.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchgen_kernels.attention import paged_attention
from batchgen_kernels.kv_cache import allocate_kv, write_kv
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.layers import add_norm, rotate_and_store, silu_mul
from batchgen_kernels.products import expert_product, product
from batchgen_kernels.shaping import penalize, restrict
from batchgen_kernels.step import StepKernels
from batchgen_kernels.verification import logprobs, sample, sample_draft

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip


@dataclass(frozen=True, kw_only=True)
class Kernels(StepKernels):
    """One implementation of each operation. The defaults are the twins."""

    name: str = "torch"
    allocate_kv: Callable[..., tuple[Tensor, Tensor]] = allocate_kv
    write_kv: Callable[..., None] = write_kv
    paged_attention: Callable[..., Tensor] = paged_attention
    penalize: Callable[..., Tensor] = penalize
    restrict: Callable[..., None] = restrict
    sample: Callable[..., Tensor] = sample
    sample_draft: Callable[..., tuple[Tensor, Tensor]] = sample_draft
    logprobs: Callable[..., Tensor] = logprobs
    add_norm: Callable[..., tuple[Tensor, Tensor]] = add_norm
    silu_mul: Callable[..., Tensor] = silu_mul
    rotate_and_store: Callable[..., Tensor] = rotate_and_store
    product: Callable[..., Tensor] = product
    expert_product: Callable[..., Tensor] = expert_product
    # The dtype in which `product` wants FP8 weights on a device.
    fp8_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.uint8
    launch_table: LaunchTable = field(default_factory=LaunchTable)


TWINS = Kernels()


def triton_kernels(chip: "Chip | None" = None) -> Kernels:
    """Import the Triton kernels. `TRITON_INTERPRET=1` counts only if it is set before this."""
    # Fused multiply-adds, which Triton 3.10 turns off by default and 3.9 warns about.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    from batchgen_kernels import (
        attention_triton,
        kv_cache_triton,
        layers_triton,
        products_triton,
        shaping_triton,
        step_triton,
        verification_triton,
    )

    table = LaunchTable(chip)
    return Kernels(
        name="triton",
        write_kv=kv_cache_triton.write_kv,
        paged_attention=partial(attention_triton.paged_attention, launches=table),
        penalize=shaping_triton.penalize,
        restrict=shaping_triton.restrict,
        **vars(step_triton.KERNELS),
        **verification_triton.bind(table),
        add_norm=layers_triton.add_norm,
        silu_mul=layers_triton.silu_mul,
        rotate_and_store=layers_triton.rotate_and_store,
        product=products_triton.product,
        expert_product=products_triton.expert_product,
        fp8_dtype=lambda device: table.chip(device).fp8,
        launch_table=table,
    )
