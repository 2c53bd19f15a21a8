"""Runs the phases of a step, as HIP or CUDA graphs where they have been captured and checked.

HIP graphs have given wrong results without an error, and not always from their first replay. So a
graph is compared with its eager phase when it is captured, again after all captures, and now and
then during the job.

A graph with collectives must be replayed on all ranks or on none. So every choice here follows
from what all ranks share: the mode, which rank 0 announces, a count of the phase's replays, or a
vote. Any other error ends the process, and with it the whole group.
"""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial

import torch
from torch import Tensor

from batchgen_kernels.fp8 import decode

log = logging.getLogger(__name__)

Launch = Callable[[], None]
# Captures a function as a graph, and returns a function that replays it.
Recorder = Callable[[Launch], Launch]
# Whether something holds on every rank that runs a phase, given whether it holds here.
Agree = Callable[[bool], bool]

# Graph sizes, as (up to this many tokens, in steps of this many). Coarser steps waste more on
# padding. Larger batches run eagerly, since launching is then a small share of their time.
CLASS_WIDTHS = ((256, 16), (512, 32), (1024, 64), (2048, 128))
TOLERANCE = 0.02
# Which of a phase's replays are checked in a job. A check takes about as long as a step. The first
# ones come early, since a process whose graphs are bad tends to have them from its start.
EARLY_CHECKS, CHECK_PERIOD = (16, 256), 4096
# Kernels that sum with atomics round differently each time, which can flip a near-tie between
# tokens. So a job blames a graph only if it differs far more than eager reruns do among themselves.
RERUNS, NOISE_MARGIN = 8, 8
NO_MEMORY = "there is too little memory to compare a graph with the eager step"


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


class Mode(Enum):
    """How a phase that has a graph is run."""

    CAPTURE = auto()  # it runs eagerly, since later captures may yet damage its graph
    RECHECK = auto()  # its graph is checked once, and after that it runs eagerly
    REPLAY = auto()  # its graph is replayed, and checked now and then
    EAGER = auto()  # there are no graphs, and this mode is final


class BadGraph(Exception):
    """A graph failed its capture or a check. Every rank raises it at the same point."""


class Snapshot:
    """A copy of some tensors, which keeps its memory when it is taken again."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._pairs = [(tensor, tensor.clone()) for tensor in tensors]

    def retake(self) -> None:
        for tensor, saved in self._pairs:
            saved.copy_(tensor)

    def restore(self) -> None:
        for tensor, saved in self._pairs:
            tensor.copy_(saved)

    def differences(self) -> int:
        """How many of the tensors' elements are not close to the copy's. The host waits for it."""
        unequal = (pair for pair in self._pairs if not torch.equal(*pair))
        return sum(int(_close(*pair).logical_not().count_nonzero()) for pair in unequal)


class Graphs:
    """The graphs of a runner's phases. A phase takes only sizes, and writes `watched` buffers.

    A check runs a phase twice, and restores the buffers in between. The KV cache is too large for
    that and has no need of it: a phase writes a position's keys and values before it reads them.
    """

    def __init__(self, watched: Sequence[Tensor], recorder: Recorder | None) -> None:
        self.failure: str | None = None
        self._watched = watched
        # Further buffers, which a job's phases can write though the warm-up's don't.
        self.watched_in_job: Sequence[Tensor] = ()
        # Whether the job's checks must wait for a step that can be run twice.
        self.postponing = False
        self._recorder = recorder
        self._mode = Mode.EAGER if recorder is None else Mode.REPLAY
        self._capturing = False
        # On rank 0, it orders the other ranks to switch too.
        self.on_switch: Callable[[Mode], None] = lambda mode: None
        self._replays: dict[tuple[object, ...], Launch] = {}
        self._to_recheck: set[tuple[object, ...]] = set()
        self._replay_counts: Counter[Callable[..., None]] = Counter()

    def __len__(self) -> int:
        return len(self._replays)

    @property
    def capturing(self) -> bool:
        """Whether a phase that has no graph is captured when it runs."""
        return self._capturing and self._mode is not Mode.EAGER

    @capturing.setter
    def capturing(self, wanted: bool) -> None:
        self._capturing = wanted

    @property
    def rechecking(self) -> bool:
        """Whether some graph has yet to be checked after the last capture."""
        return bool(self._to_recheck)

    def switch(self, mode: Mode) -> None:
        if self._mode is Mode.EAGER:
            return
        self._mode = mode
        self.on_switch(mode)
        if mode is Mode.RECHECK:
            self._to_recheck = set(self._replays)
        elif mode is Mode.EAGER:
            self._recorder = None
            self._replays.clear()
            self._to_recheck.clear()

    def run(self, phase: Callable[..., None], *sizes: int, agree: Agree = bool) -> None:
        key = (phase, *sizes)
        try:
            if key not in self._replays:
                if self.capturing:
                    self._replays[key] = self._capture(partial(phase, *sizes), agree)
                else:
                    phase(*sizes)
            elif self._check_is_due(phase, key):
                self._check(self._replays[key], partial(phase, *sizes), agree)
            elif self._mode is Mode.REPLAY:
                self._replays[key]()
            else:
                phase(*sizes)
        except BadGraph as error:
            self.failure = f"{phase.__name__.strip('_')} at size {list(sizes)}: {error}"
            log.warning("Going on without graphs, which is slower. In %s", self.failure)
            self.switch(Mode.EAGER)

    def _check_is_due(self, phase: Callable[..., None], key: tuple[object, ...]) -> bool:
        if key in self._to_recheck:
            self._to_recheck.remove(key)
            return True
        if self._mode is not Mode.REPLAY or self.postponing:
            return False
        count = self._replay_counts[phase] = self._replay_counts[phase] + 1
        return count in EARLY_CHECKS or count % CHECK_PERIOD == 0

    def _capture(self, function: Launch, agree: Agree) -> Launch:
        """Leaves the buffers as the eager function does, whatever the graph makes of them."""
        assert self._recorder is not None
        if (snapshots := _two_snapshots(self._watched, agree)) is None:
            function()
            raise BadGraph(NO_MEMORY)
        before, expected = snapshots
        function()
        expected.retake()
        try:
            before.restore()
            try:
                replay = self._recorder(function)
            except RuntimeError as error:
                # Out of memory lands here too: a capture can need more than the eager run did.
                agree(False)
                raise BadGraph(error) from error
            if not agree(True):
                raise BadGraph("another rank could not capture it")
            before.restore()
            replay()
            if not agree(expected.differences() == 0):
                raise BadGraph("the graph's replay differs from the eager step")
            return replay
        finally:
            expected.restore()

    def _check(self, replay: Launch, function: Launch, agree: Agree) -> None:
        """The eager function runs last, so it also overwrites the KV that the graph has written."""
        if (snapshots := _two_snapshots([*self._watched, *self.watched_in_job], agree)) is None:
            function()
            if self._mode is Mode.RECHECK:
                raise BadGraph(NO_MEMORY)
            log.warning("A check was left out, since %s", NO_MEMORY)
            return
        before, latest = snapshots

        def differences_in_rerun() -> int:
            latest.retake()
            before.restore()
            function()
            return latest.differences()

        replay()
        wrong = differences_in_rerun()
        if agree(wrong == 0):
            return
        if self._mode is Mode.RECHECK:
            raise BadGraph("after later captures, the graph's replay differs from the eager step")
        noise = max(differences_in_rerun() for _ in range(RERUNS))
        if not agree(wrong <= NOISE_MARGIN * noise):
            raise BadGraph(
                "a graph that was right at start-up now differs from the eager step. This step "
                "keeps the eager result, but earlier steps used graphs unchecked, so this worker's "
                "earlier samples, and those under way, may be wrong. To be sure of them, run the "
                "job into a new --output with --enforce-eager."
            )


def _two_snapshots(tensors: Sequence[Tensor], agree: Agree) -> tuple[Snapshot, Snapshot] | None:
    """None on every rank if any of them lacks the memory."""
    try:
        snapshots = Snapshot(tensors), Snapshot(tensors)
    except torch.OutOfMemoryError:
        snapshots = None
    return snapshots if agree(snapshots is not None) else None


def _close(found: Tensor, expected: Tensor) -> Tensor:
    """For each element."""
    if found.dtype == torch.uint8:
        # In an FP8 cache, a difference in rounding is a whole step.
        return decode(found).isclose(decode(expected), rtol=1 / 8, atol=TOLERANCE)
    if not found.is_floating_point():
        return found == expected
    return found.isclose(expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)
