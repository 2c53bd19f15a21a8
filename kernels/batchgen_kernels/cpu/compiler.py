"""Compile a C kernel for this processor, and call it with tensors."""

import ctypes
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import torch
from torch import Tensor
from torch.profiler import record_function

log = logging.getLogger(__name__)


@cache
def compile_library(source: str, **constants: int) -> ctypes.CDLL | None:
    """Build and load `source`, or warn and return None.

    Compiling takes under a second. Nothing is cached on disk, because a cluster's nodes share
    files but may have different processors.
    """
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        *("-O3", "-shared", "-fPIC", "-ffp-contract=fast"),
        "-march=native" if platform.machine() == "x86_64" else "-mcpu=native",
        # Apple's compiler has no OpenMP. Elsewhere the library joins torch's thread pool.
        *([] if platform.system() == "Darwin" else ["-fopenmp"]),
        *(f"-D{name}={int(value)}" for name, value in constants.items()),
        str(Path(__file__).with_name(source)),
    ]
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = f"{folder}/kernel.so"
            subprocess.run([*command, "-o", library, "-lm"], check=True, capture_output=True)
            return ctypes.CDLL(library)
    except (OSError, subprocess.CalledProcessError) as error:
        log.warning(
            "Could not compile %s, so its slower torch reference runs instead. "
            "Install gcc, or set CC. The cause: %s",
            source,
            getattr(error, "stderr", b"").decode(errors="replace").strip() or error,
        )
        return None


def call(library: ctypes.CDLL, function: str, *arguments: Tensor | int | float | None) -> None:
    """Pass tensors as pointers, None as NULL, ints as int64_t and floats as double."""
    with record_function(function) if torch._C._autograd._profiler_enabled() else nullcontext():
        getattr(library, function)(*map(_convert, arguments))


def _convert(argument: Tensor | int | float | None) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    return ctypes.c_void_p(None if argument is None else argument.data_ptr())
