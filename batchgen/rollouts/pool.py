"""The processes that run a worker's rollouts, and whom to blame when one dies or hangs.

Rollouts share a few processes. If one is lost, the rollout that was running in it starts again in a
process of its own, and fails if it loses that too. The others just start again.
"""

import os
import selectors
import signal
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from batchgen.errors import Failure, Refusal
from batchgen.process.spawning import describe_exit, spawn
from batchgen.rollouts import wire
from batchgen.rollouts.wire import INTERRUPT, NOBODY, Channel, Pulse

IMPORT_SECONDS = 600.0
BLOCKED_SECONDS = 2.0  # A process that is busy with one step for this long gets no new rollouts.
INTERRUPT_SECONDS = 3.0  # how long it may ignore an interrupt before it is killed
MOST_GAP_SECONDS = 5.0  # A longer gap between two looks may be a suspension, and counts as this.
# Stuck and retired processes are replaced, up to this many times the usual number in all.
MOST_SPARE = 4


class RolloutProcess:
    """The worker's handle on one process of runner.py."""

    def __init__(self, load: wire.Load, alone: bool = False) -> None:
        # With a fixed hash seed, a function that iterates over a set repeats its calls.
        variables = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}
        self._process, connection = spawn("batchgen.rollouts.runner", **variables)
        link = socket.socket(fileno=os.dup(connection.fileno()))
        with connection, tempfile.TemporaryFile() as memory, suppress(ConnectionError):
            memory.truncate(Pulse.BYTES)
            self._pulse = Pulse(memory.fileno())
            self._pulse.beat(NOBODY, IMPORT_SECONDS)
            socket.send_fds(link, [b"\0"], [memory.fileno()])
            connection.send(load)
        self.channel, self.alone, self._load = Channel(link), alone, load
        self.rollouts: dict[int, wire.Start] = {}
        self.result_schema: str | None = None  # known once the function has been imported
        self.retired = (
            False  # A rollout that timed out may have left a thread or a program running.
        )
        self.lost: str | None = None  # why, once it has died or been given up
        self._beats, self._looked, self._still = 0, time.monotonic(), 0.0

    @property
    def blocked(self) -> bool:
        return self.result_schema is not None and self._still > BLOCKED_SECONDS

    @property
    def running(self) -> int:
        return self._pulse.read()[1]

    def start(self, start: wire.Start) -> None:
        self.rollouts[start.rollout] = start
        self.channel.send(start)

    def poll(self) -> list[wire.Ask | wire.Ended]:
        """Its new messages. Raises Refusal if the function can't be imported."""
        died, messages = self._process.poll() is not None, []
        for message in self.channel.receive():
            if isinstance(message, wire.Loaded):
                self.result_schema = message.result_schema
            elif isinstance(message, wire.NotLoaded):
                raise Refusal(f"--rollout {self._load.source.path} can't be used: {message.reason}")
            elif message.rollout in self.rollouts:
                messages.append(message)
                if isinstance(message, wire.Ended):
                    del self.rollouts[message.rollout]
                    self.retired |= message.timed_out
        if died:
            self.lost = f"the rollout ended its process: {describe_exit(self._process.returncode)}"
        elif self._is_stuck():
            self.lost = wire.describe_timeout(self._load.timeout)
        return messages

    def kill(self) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self.channel.socket.close()

    def not_imported(self) -> str:
        code = self._process.returncode
        cause = f"it took over {IMPORT_SECONDS:g} s" if code is None else describe_exit(code)
        return f"--rollout {self._load.source.path} could not be imported: {cause}."

    def _is_stuck(self) -> bool:
        """Interrupt a step that has used up its time, and say whether even that has not helped."""
        (beats, _, allowed), now = self._pulse.read(), time.monotonic()
        gap, before = min(now - self._looked, MOST_GAP_SECONDS), self._still
        self._still = before + gap if beats == self._beats else 0.0
        self._beats, self._looked = beats, now
        if self._still > allowed:
            self._process.send_signal(INTERRUPT)
        return before > max(allowed, 0) + INTERRUPT_SECONDS and self._still > 0


def read_result_schema(source: wire.Source) -> str:
    """Import the function in a process of its own, to check it and read its annotation."""
    process = RolloutProcess(wire.Load(source, IMPORT_SECONDS))
    try:
        while process.result_schema is None:
            if process.lost:
                raise Refusal(process.not_imported())
            _wait([process], 0.05)
            process.poll()
        return process.result_schema
    finally:
        process.kill()


def _wait(processes: list[RolloutProcess], seconds: float) -> None:
    with selectors.DefaultSelector() as selector:
        for channel in (process.channel for process in processes if not process.channel.closed):
            unsent = 0 if channel.flush() else selectors.EVENT_WRITE
            selector.register(channel.socket, selectors.EVENT_READ | unsent)
        selector.select(seconds)


class Pool:
    """Runs rollouts without ever waiting for them. `width` processes are shared."""

    def __init__(self, source: wire.Source, timeout: float, width: int) -> None:
        self._load, self._width = wire.Load(source, timeout), width
        self._processes: list[RolloutProcess] = []
        self._places: dict[int, RolloutProcess] = {}  # by rollout
        self._queued: deque[wire.Start] = deque()
        self._suspects: deque[wire.Start] = deque()

    @property
    def queued(self) -> int:
        """Rollouts that are waiting for a shared process, or for its import to end."""
        importing = (p for p in self._processes if p.result_schema is None and not p.alone)
        return len(self._queued) + sum(len(process.rollouts) for process in importing)

    @property
    def held_up(self) -> int:
        """Rollouts that are stuck behind another, or are waiting to be run alone."""
        return len(self._suspects) + sum(len(p.rollouts) for p in self._processes if p.blocked)

    def start(self, start: wire.Start) -> None:
        self._queued.append(start)

    def answer(self, answer: wire.Answer) -> None:
        if process := self._places.get(answer.rollout):
            process.channel.send(answer)

    def abandon(self, rollout: int) -> None:
        if process := self._places.pop(rollout, None):
            del process.rollouts[rollout]
            process.channel.send(wire.Abandon(rollout))
            return
        for queue in (self._queued, self._suspects):
            for start in [start for start in queue if start.rollout == rollout]:
                queue.remove(start)

    def poll(self, waiting_for_model: Callable[[int], bool]) -> list[Any]:
        """The Ask and Ended messages so far, and a Start for each rollout that starts again."""
        events: list[Any] = []
        for process in list(self._processes):
            messages = process.poll()
            for ended in (message for message in messages if isinstance(message, wire.Ended)):
                del self._places[ended.rollout]
            events += messages
            if process.lost or (not process.rollouts and (process.alone or process.retired)):
                if process.lost and process.result_schema is None:
                    raise Failure(process.not_imported())
                process.kill()
                self._processes.remove(process)
                events += self._blame(process, waiting_for_model)
        return events

    def flush(self) -> None:
        """Hand out the rollouts that wait for a process, and send what has been queued."""
        while self._suspects and sum(process.alone for process in self._processes) < self._width:
            self._place(self._suspects.popleft(), self._spawn(alone=True))
        while self._queued and (process := self._shared_process()):
            self._place(self._queued.popleft(), process)
        for process in self._processes:
            process.channel.flush()

    def wait(self, seconds: float) -> None:
        _wait(self._processes, seconds)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    def _blame(
        self, process: RolloutProcess, waiting_for_model: Callable[[int], bool]
    ) -> list[Any]:
        rollouts = process.rollouts
        for rollout in rollouts:
            del self._places[rollout]
        if process.alone:
            return [wire.Ended(rollout, error=process.lost) for rollout in rollouts]
        # If no step was running, a thread did it, most likely of a rollout that waits for it.
        suspects = {process.running} if process.running != NOBODY else set()
        suspects = suspects or {r for r in rollouts if not waiting_for_model(r)} or set(rollouts)
        for rollout, start in rollouts.items():
            (self._suspects if rollout in suspects else self._queued).append(start)
        return list(rollouts.values())

    def _shared_process(self) -> RolloutProcess | None:
        shared = [process for process in self._processes if not process.alone]
        usable = [process for process in shared if not (process.blocked or process.retired)]
        least = min(usable, key=lambda process: len(process.rollouts), default=None)
        may_add = len(usable) < self._width and len(shared) < MOST_SPARE * self._width
        return self._spawn() if may_add and (least is None or least.rollouts) else least

    def _spawn(self, alone: bool = False) -> RolloutProcess:
        self._processes.append(process := RolloutProcess(self._load, alone))
        return process

    def _place(self, start: wire.Start, process: RolloutProcess) -> None:
        self._places[start.rollout] = process
        process.start(start)
