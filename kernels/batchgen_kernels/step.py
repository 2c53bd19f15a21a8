"""The small kernels of a step, around the model and the sampler."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchgen_kernels.acceptance import accept
from batchgen_kernels.batching import LogitRows, Packed, logit_rows, pack, prefix_sums
from batchgen_kernels.catch_up import begin_catch_up, keep_right_drafts, skip_cached
from batchgen_kernels.chains import begin_head, extend_chains
from batchgen_kernels.grants import grant
from batchgen_kernels.lookup import lookup
from batchgen_kernels.ngrams import guess, learn
from batchgen_kernels.proposals import choose, settle


@dataclass(frozen=True, kw_only=True)
class StepKernels:
    """The defaults are the references."""

    # In the order of a step.
    grant: Callable[..., None] = grant
    prefix_sums: Callable[..., Tensor] = prefix_sums
    pack: Callable[..., Packed] = pack
    logit_rows: Callable[..., LogitRows] = logit_rows
    accept: Callable[..., None] = accept
    settle: Callable[..., None] = settle
    choose: Callable[..., None] = choose
    # N-gram drafts.
    lookup: Callable[..., tuple[Tensor, Tensor]] = lookup
    learn: Callable[..., None] = learn
    guess: Callable[..., tuple[Tensor, Tensor]] = guess
    # A draft model or an EAGLE-3 head.
    skip_cached: Callable[..., None] = skip_cached
    keep_right_drafts: Callable[..., None] = keep_right_drafts
    begin_catch_up: Callable[..., None] = begin_catch_up
    begin_head: Callable[..., Tensor] = begin_head
    extend_chains: Callable[..., None] = extend_chains
