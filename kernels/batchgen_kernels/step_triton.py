"""The Triton versions of the kernels in step.py."""

from batchgen_kernels import acceptance_triton, lookup_triton, ngrams_triton
from batchgen_kernels.step import StepKernels

KERNELS = StepKernels(
    accept=acceptance_triton.accept,
    lookup=lookup_triton.lookup,
    learn=ngrams_triton.learn,
    guess=ngrams_triton.guess,
)
