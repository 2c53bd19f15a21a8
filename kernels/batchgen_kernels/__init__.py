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
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.kv_cache import allocate_kv, write_kv
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.layers import (
    add_norm,
    add_norm_fp8,
    rotary_table,
    rotate_and_store,
    silu_mul,
    silu_mul_fp8,
)
from batchgen_kernels.products import expert_product, product
from batchgen_kernels.routing import Routing, choose_experts, combine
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
    add_norm_fp8: Callable[..., tuple[Quantized, Tensor]] = add_norm_fp8
    silu_mul: Callable[..., Tensor] = silu_mul
    silu_mul_fp8: Callable[..., Quantized] = silu_mul_fp8
    rotary_table: Callable[..., Tensor] = rotary_table
    rotate_and_store: Callable[..., Tensor] = rotate_and_store
    product: Callable[..., Tensor] = product
    expert_product: Callable[..., Tensor] = expert_product
    choose_experts: Callable[..., tuple[Routing, Tensor]] = choose_experts
    combine: Callable[..., Tensor] = combine
    # The dtype in which `product` wants FP8 weights on a device.
    fp8_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.uint8
    # Whether MXFP4 weights stay packed on a device. A CPU would spend its steps widening them.
    packs_mxfp4: Callable[[torch.device], bool] = lambda device: device.type != "cpu"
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
        routing_triton,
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
        add_norm_fp8=layers_triton.add_norm_fp8,
        silu_mul=layers_triton.silu_mul,
        silu_mul_fp8=layers_triton.silu_mul_fp8,
        rotary_table=layers_triton.rotary_table,
        rotate_and_store=layers_triton.rotate_and_store,
        product=partial(products_triton.product, launches=table),
        expert_product=partial(products_triton.expert_product, launches=table),
        choose_experts=routing_triton.choose_experts,
        combine=routing_triton.combine,
        fp8_dtype=lambda device: table.chip(device).fp8,
        packs_mxfp4=lambda device: True,
        launch_table=table,
    )
