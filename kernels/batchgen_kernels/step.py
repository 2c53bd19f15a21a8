"""The integer kernels of a step, around the model and the sampler."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from batchgen_kernels.acceptance import accept
from batchgen_kernels.lookup import lookup
from batchgen_kernels.ngrams import guess, learn


@dataclass(frozen=True, kw_only=True)
class StepKernels:
    """The defaults are the twins."""

    accept: Callable[..., Tensor] = accept
    lookup: Callable[..., tuple[Tensor, Tensor]] = lookup
    learn: Callable[..., None] = learn
    guess: Callable[..., tuple[Tensor, Tensor]] = guess
