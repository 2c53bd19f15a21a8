"""Runs the checks of the Triton kernels on this machine's GPU, or else in Triton's interpreter.

Triton chooses between the two when it is imported. So the tests' own process always interprets and
sees no GPU, and the checks go to a child process that has the GPU.
"""

import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from unittest import mock

import torch

from batchgen_kernels import triton_kernels
from batchgen_kernels.checks import Checks

TRITON = triton_kernels()
IS_GPU_BUILD = bool(torch.version.hip or torch.version.cuda)
VISIBILITY = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
SAVED = "BATCHGEN_TESTS_VISIBILITY"


def hide_gpus():
    if IS_GPU_BUILD and SAVED not in os.environ:
        os.environ[SAVED] = json.dumps({k: os.environ[k] for k in VISIBILITY if k in os.environ})
        os.environ.update(dict.fromkeys(VISIBILITY, "-1"))


def child_process(setup="", sees_gpus=False):
    """Yields a function that makes a call in a process without Triton's interpreter."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=exec, initargs=(setup,)) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_DISABLE_LINE_INFO="1"):
            if sees_gpus:
                for name in VISIBILITY:
                    os.environ.pop(name, None)
                os.environ.update(json.loads(os.environ.get(SAVED, "{}")))
            pool.submit(int).result()
        yield lambda *call, **options: pool.submit(*call, **options).result()


@cache
def _gpu_process():
    """The generator is kept too, since closing it would end the process."""
    process = child_process(sees_gpus=True)
    return next(process), process


@cache
def has_gpu():
    return IS_GPU_BUILD and _gpu_process()[0](torch.cuda.is_available)


def _check_on_gpu(dtype, fp8_cache, name, *arguments, **options):
    getattr(Checks(TRITON, torch.device("cuda"), dtype, fp8_cache), name)(*arguments, **options)


class GpuChecks:
    def __init__(self, dtype, fp8_cache):
        self._settings = dtype, fp8_cache

    def __getattr__(self, name):
        return partial(_gpu_process()[0], _check_on_gpu, *self._settings, name)


def checks_for(kernels, dtype, fp8_cache=False):
    if kernels is TRITON and has_gpu():
        return GpuChecks(dtype, fp8_cache)
    return Checks(kernels, torch.device("cpu"), dtype, fp8_cache)
