"""Compare kernels with the references on random inputs. A mismatch is an AssertionError."""

from batchgen_kernels.checks.attention import AttentionChecks
from batchgen_kernels.checks.delta_rule import DeltaChecks
from batchgen_kernels.checks.layers import LayerChecks
from batchgen_kernels.checks.sampling import SamplingChecks
from batchgen_kernels.checks.sparse import SparseChecks
from batchgen_kernels.checks.step import StepChecks


class Checks(AttentionChecks, DeltaChecks, LayerChecks, SamplingChecks, SparseChecks, StepChecks):
    """All the checks, for one set of kernels on one device and in one dtype."""
