"""batchgen's kernels in three interchangeable sets: Triton, C for CPUs, and plain torch.

The plain torch version of a kernel is its reference: its specification and its test oracle. The
shapes and the meaning of the arguments are documented there. Importing this needs no Triton.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from batchgen_kernels import delta_rule as delta_references
from batchgen_kernels.acceptance import accept, allot_drafts, calibrate, choose_drafts
from batchgen_kernels.attention import allocate_kv, paged_attention, write_kv
from batchgen_kernels.batching import LogitRows, Packed, logit_rows, pack, prefix_sums
from batchgen_kernels.draft_model import (
    begin_catch_up,
    begin_eagle_chains,
    extend_chains,
    keep_accepted_kv,
    skip_cached,
)
from batchgen_kernels.fp8 import Quantized
from batchgen_kernels.launch_table import LaunchTable
from batchgen_kernels.layers import (
    add_norm,
    add_norm_fp8,
    gate_heads,
    rotary_table,
    rotate_and_store,
    silu_mul,
    silu_mul_fp8,
    soft_cap,
)
from batchgen_kernels.logits_processors import penalize, restrict
from batchgen_kernels.matmul import expert_matmul, matmul
from batchgen_kernels.ngrams import guess, learn, lookup
from batchgen_kernels.routing import Routing, choose_experts, combine
from batchgen_kernels.sampling import logprobs, sample, sample_draft
from batchgen_kernels.sparse_kv import choose_pages

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip


@dataclass(frozen=True, kw_only=True)
class Kernels:
    """One implementation of each operation. The defaults are the references."""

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
    gate_heads: Callable[..., Tensor] = gate_heads
    soft_cap: Callable[..., Tensor] = soft_cap
    fold_log: Callable[..., None] = delta_references.fold_log
    causal_conv: Callable[..., Tensor] = delta_references.causal_conv
    delta_rule: Callable[..., Tensor] = delta_references.delta_rule
    matmul: Callable[..., Tensor] = matmul
    expert_matmul: Callable[..., Tensor] = expert_matmul
    choose_experts: Callable[..., tuple[Routing, Tensor]] = choose_experts
    combine: Callable[..., Tensor] = combine
    # The bookkeeping of a step, in the order in which the step calls it.
    allot_drafts: Callable[..., None] = allot_drafts
    prefix_sums: Callable[..., Tensor] = prefix_sums
    pack: Callable[..., Packed] = pack
    logit_rows: Callable[..., LogitRows] = logit_rows
    accept: Callable[..., None] = accept
    calibrate: Callable[..., None] = calibrate
    choose_drafts: Callable[..., None] = choose_drafts
    # N-gram drafts.
    lookup: Callable[..., tuple[Tensor, Tensor]] = lookup
    learn: Callable[..., None] = learn
    guess: Callable[..., tuple[Tensor, Tensor]] = guess
    # A draft model or an EAGLE-3 head.
    skip_cached: Callable[..., None] = skip_cached
    keep_accepted_kv: Callable[..., None] = keep_accepted_kv
    begin_catch_up: Callable[..., None] = begin_catch_up
    begin_eagle_chains: Callable[..., Tensor] = begin_eagle_chains
    extend_chains: Callable[..., None] = extend_chains
    # The target's own drafts.
    choose_pages: Callable[..., None] = choose_pages
    # The dtype in which `matmul` expects FP8 weights on a given device.
    fp8_dtype: Callable[[torch.device], torch.dtype] = lambda device: torch.uint8
    # Whether MXFP4 weights stay packed. On a CPU, unpacking them in every step would be too slow.
    packs_mxfp4: Callable[[torch.device], bool] = lambda device: device.type != "cpu"
    launch_table: LaunchTable = field(default_factory=LaunchTable)


REFERENCE = Kernels()


def triton_kernels(chip: "Chip | None" = None) -> Kernels:
    """Import the Triton kernels. `TRITON_INTERPRET=1` only has an effect if it is set first."""
    # Keep fused multiply-adds on. Triton 3.10 turns them off by default, and 3.9 warns of that.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    from batchgen_kernels import (
        acceptance_triton,
        attention_triton,
        batching_triton,
        conv_triton,
        delta_rule_triton,
        draft_model_triton,
        layers_triton,
        logits_processors_triton,
        matmul_triton,
        ngrams_triton,
        rotary_triton,
        routing_triton,
        sampling_triton,
        sparse_kv_triton,
    )

    table = LaunchTable(chip)
    return Kernels(
        name="triton",
        write_kv=attention_triton.write_kv,
        paged_attention=partial(attention_triton.paged_attention, launches=table),
        penalize=logits_processors_triton.penalize,
        restrict=logits_processors_triton.restrict,
        allot_drafts=acceptance_triton.allot_drafts,
        prefix_sums=batching_triton.prefix_sums,
        pack=batching_triton.pack,
        logit_rows=batching_triton.logit_rows,
        accept=acceptance_triton.accept,
        calibrate=acceptance_triton.calibrate,
        choose_drafts=acceptance_triton.choose_drafts,
        lookup=ngrams_triton.lookup,
        learn=ngrams_triton.learn,
        guess=ngrams_triton.guess,
        skip_cached=draft_model_triton.skip_cached,
        keep_accepted_kv=draft_model_triton.keep_accepted_kv,
        begin_catch_up=draft_model_triton.begin_catch_up,
        begin_eagle_chains=draft_model_triton.begin_eagle_chains,
        extend_chains=draft_model_triton.extend_chains,
        choose_pages=partial(sparse_kv_triton.choose_pages, launches=table),
        **sampling_triton.bind(table),
        add_norm=layers_triton.add_norm,
        add_norm_fp8=layers_triton.add_norm_fp8,
        silu_mul=layers_triton.silu_mul,
        silu_mul_fp8=layers_triton.silu_mul_fp8,
        rotary_table=rotary_triton.rotary_table,
        rotate_and_store=rotary_triton.rotate_and_store,
        gate_heads=layers_triton.gate_heads,
        soft_cap=layers_triton.soft_cap,
        fold_log=delta_rule_triton.fold_log,
        causal_conv=conv_triton.causal_conv,
        delta_rule=partial(delta_rule_triton.delta_rule, launches=table),
        matmul=partial(matmul_triton.matmul, launches=table),
        expert_matmul=partial(matmul_triton.expert_matmul, launches=table),
        choose_experts=routing_triton.choose_experts,
        combine=routing_triton.combine,
        fp8_dtype=lambda device: table.chip(device).fp8,
        packs_mxfp4=lambda device: True,
        launch_table=table,
    )
