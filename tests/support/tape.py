"""Stands in for a GPU graph: records torch's operations and Triton's launches, and replays them."""

from inspect import isfunction
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from batchgen_kernels import cpu
from batchgen_kernels.cpu import CPU_KERNELS, matmul

# Each would make the host wait for the device, or copy from the host into a graph.
HOST_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "lift_fresh"}
DATA_SHAPES = {"nonzero", "masked_select", "unique", "_unique2", "repeat_interleave", "bincount"}


class Tape(TorchDispatchMode):
    """Like a graph, it keeps the tensors and the numbers that it saw, and runs no Python again."""

    def __init__(self, function):
        super().__init__()
        self.calls = []
        self._launching = False
        # torch's dispatcher doesn't see the CPU's kernels: C, or references that read values.
        kernels = {k: self._recorded(v) for k, v in vars(CPU_KERNELS).items() if isfunction(v)}
        with (
            self,
            mock.patch.object(InterpretedFunction, "run", self._recorded(InterpretedFunction.run)),
            mock.patch.object(matmul, "call", self._recorded(matmul.call)),
            # For the kernels that a layer took before they were patched.
            mock.patch.object(cpu, "call", self._recorded(cpu.call)),
            mock.patch.dict(vars(CPU_KERNELS), kernels),
        ):
            function()

    def _recorded(self, launch):
        """One call on the tape, whatever it does inside."""

        def recorded_launch(*arguments, **options):
            if self._launching:
                return launch(*arguments, **options)
            with _disable_current_modes(), mock.patch.object(self, "_launching", True):
                result = launch(*arguments, **options)
            self.calls.append((launch, arguments, options, result))
            return result

        return recorded_launch

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        assert name not in HOST_READS, f"{operation} involves the host"
        masks = name.startswith("index") and any(
            torch.is_tensor(index) and index.dtype == torch.bool
            for indices in arguments
            if isinstance(indices, list)
            for index in indices
        )
        assert name not in DATA_SHAPES and not masks, f"{operation} has a shape that data decides"
        result = operation(*arguments, **options or {})
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def __call__(self):
        for operation, arguments, options, kept in self.calls:
            result = operation(*arguments, **options)
            for old, new in zip(tree_leaves(kept), tree_leaves(result), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)
                elif isinstance(new, torch.ScriptObject):
                    torch.distributed.Work.unbox(new).wait()

    def outline(self):
        """All that a graph fixes: each call with its shapes, grid and scalar arguments."""
        return [
            tree_map(lambda x: str((x.shape, x.dtype)) if torch.is_tensor(x) else x, call[:3])
            for call in self.calls
        ]

    @property
    def has_collectives(self):
        return any(getattr(call[0], "namespace", None) == "c10d" for call in self.calls)

    @property
    def kernels(self):
        return {call[1][0].fn.__name__ for call in self.calls if "grid" in call[2]}


def fails_on_rank_1(function):
    """A recorder for which, as with a graph, recording runs nothing."""
    if torch.distributed.get_rank() == 1:
        raise RuntimeError("operation not permitted when stream is capturing")
    return function
