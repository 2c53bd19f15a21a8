"""Counts what a GPU would launch: Triton's kernels, and torch's operations that touch memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import KernelInterface

# They only allocate, or change a tensor's shape in place.
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}


class _Operations(TorchDispatchMode):
    def __init__(self, names: list[str]) -> None:
        super().__init__()
        self._names = names

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Under inference mode, `to`, `reshape` and their like arrive whole, and may be free.
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        is_empty = isinstance(result, torch.Tensor) and not result.numel()
        if not (func.is_view or name in FREE or is_empty):
            self._names.append(name)
        return result


@contextmanager
def record_launches() -> Iterator[list[str]]:
    """The list fills with their names. Triton's kernels are not run, so use meta tensors.

    A copy to or from the device counts as a launch. So does a sort, though it takes several.
    """
    names: list[str] = []

    def launcher(kernel: Any, grid: Any) -> Any:
        return lambda *args, **kwargs: names.append(kernel.fn.__name__)

    with mock.patch.object(KernelInterface, "__getitem__", launcher), _Operations(names):
        yield names
