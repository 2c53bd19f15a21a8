"""The Triton versions of the kernels in step.py."""

from batchgen_kernels import (
    acceptance_triton,
    batching_triton,
    catch_up_triton,
    chains_triton,
    grants_triton,
    lookup_triton,
    ngrams_triton,
    proposals_triton,
)
from batchgen_kernels.step import StepKernels

KERNELS = StepKernels(
    grant=grants_triton.grant,
    prefix_sums=batching_triton.prefix_sums,
    pack=batching_triton.pack,
    logit_rows=batching_triton.logit_rows,
    accept=acceptance_triton.accept,
    settle=proposals_triton.settle,
    choose=proposals_triton.choose,
    lookup=lookup_triton.lookup,
    learn=ngrams_triton.learn,
    guess=ngrams_triton.guess,
    skip_cached=catch_up_triton.skip_cached,
    keep_right_drafts=catch_up_triton.keep_right_drafts,
    begin_catch_up=catch_up_triton.begin_catch_up,
    begin_head=chains_triton.begin_head,
    extend_chains=chains_triton.extend_chains,
)
