"""Runs the phases of a step, as HIP or CUDA graphs where they have been captured and checked."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from batchgen_kernels.fp8 import decode

log = logging.getLogger(__name__)

Launch = Callable[[], None]
# Turns a function's launches into one that repeats them.
Recorder = Callable[[Launch], Launch]
# Whether something holds on every rank that runs a phase, given whether it holds here.
Agree = Callable[[bool], bool]

# Wider classes waste more on padding, and past the last one launches are a small share of a step.
CLASS_WIDTHS = ((256, 16), (512, 32), (1024, 64), (2048, 128))
TOLERANCE = 0.02


def size_classes(step_tokens: int) -> tuple[int, ...]:
    classes = [0]
    for last, width in CLASS_WIDTHS:
        classes += range(classes[-1] + width, last + 1, width)
    return tuple(sorted({min(size, step_tokens) for size in classes[1:]}))


def gpu_recorder(device: torch.device) -> Recorder:
    """The graphs share their memory. That is safe in any order, as results go to buffers."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        # The matrix library sets up a workspace for each stream, which must outlive the graphs.
        square = torch.ones((64, 64), device=device)
        torch.addmm(square[0], square, square)

    def record(function: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        if torch.distributed.is_initialized():
            # Before ROCm 7.2.1, a poll by RCCL's watchdog breaks a capture, so it must be idle.
            torch.cuda.synchronize(device)
            torch.distributed.group.WORLD._wait_for_pending_works()  # type: ignore[union-attr]
        # The outer context restores the stream even when a capture fails.
        capture = torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")
        with torch.cuda.stream(stream), capture:
            function()
        return graph.replay

    return record


class BadGraph(Exception):
    """Every rank that runs the phase raises it at the same point, so they stay in step."""


class Graphs:
    """A phase is a function of sizes alone, which works on the `watched` buffers."""

    def __init__(self, watched: Sequence[Tensor], recorder: Recorder | None) -> None:
        self._capturing = False
        self.failure: str | None = None
        self._watched = watched
        self._recorder = recorder
        self._replays: dict[tuple[object, ...], Launch] = {}

    def __len__(self) -> int:
        return len(self._replays)

    @property
    def capturing(self) -> bool:
        return self._capturing and self._recorder is not None

    @capturing.setter
    def capturing(self, wanted: bool) -> None:
        self._capturing = wanted

    def run(self, phase: Callable[..., None], *sizes: int, agree: Agree = bool) -> None:
        key = (phase, *sizes)
        if key in self._replays:
            self._replays[key]()
        elif self._capturing and self._recorder is not None:
            try:
                self._replays[key] = self._capture(partial(phase, *sizes), self._recorder, agree)
            except BadGraph as error:
                self.failure = f"{phase.__name__.strip('_')} at size {list(sizes)}: {error}"
                log.warning("Going on without graphs, which is slower. In %s", self.failure)
                self._recorder = None
                self._replays.clear()
        else:
            phase(*sizes)

    def _capture(self, function: Launch, recorder: Recorder, agree: Agree) -> Launch:
        """Leaves the buffers as the eager function does, whatever the graph makes of them."""
        before = self._snapshot()
        function()
        expected = self._snapshot()
        try:
            self._restore(before)
            try:
                replay = recorder(function)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                agree(False)
                raise BadGraph(error) from error
            if not agree(True):
                raise BadGraph("another rank could not capture it")
            self._restore(before)
            replay()
            if not agree(bool(torch.stack(list(map(_close, self._watched, expected))).all())):
                raise BadGraph("the graph's replay differs from the eager step")
            return replay
        finally:
            self._restore(expected)

    def _snapshot(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self._watched]

    def _restore(self, snapshot: list[Tensor]) -> None:
        for tensor, saved in zip(self._watched, snapshot, strict=True):
            tensor.copy_(saved)


def _close(found: Tensor, expected: Tensor) -> Tensor:
    if found.dtype == torch.uint8:
        # In an FP8 cache, a difference in rounding is a whole step.
        return decode(found).isclose(decode(expected), rtol=1 / 8, atol=TOLERANCE).all()
    if not found.is_floating_point():
        return (found == expected).all()
    return found.isclose(expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True).all()
