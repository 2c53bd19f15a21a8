"""The processes that run a worker's rollouts, and whom to blame when one dies or hangs.

Rollouts share a few processes. If one is lost, its rollouts start again: the suspects among them in
ever smaller groups, each with a process to itself. Only one that loses a process alone fails.
"""

import os
import selectors
import signal
import socket
import subprocess
import tempfile
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress

from batchgen.errors import Failure, Refusal
from batchgen.process.signals import signals_held
from batchgen.process.spawning import describe_exit, spawn
from batchgen.rollouts import wire
from batchgen.rollouts.wire import INTERRUPT, NOBODY, Channel, Pulse

IMPORT_SECONDS = 600.0
BLOCKED_SECONDS = 2.0  # A process that is busy with one step for this long gets no new rollouts.
INTERRUPT_SECONDS = 3.0  # how long it may ignore an interrupt before it is killed
MOST_GAP_SECONDS = 5.0  # A longer gap between two looks may be a suspension, and counts as this.
# A process whose functions block it without computing for this share of this time needs help.
SLEEPY_SHARE, SLEEPY_SECONDS = 0.5, 0.5
# Processes are added for stuck, retired and sleepy ones, up to this many times the usual number.
MOST_SPARE = 4
SUSPECT_GROUPS = 4
IMPORT_TRIES = 3  # for each of the usual number of processes
# It kills a process group once its input closes, as when the worker is killed.
REAPER = 'read line; kill -s KILL -- "-$0"'

Event = wire.Ask | wire.Ended | wire.Start


class RolloutProcess:
    """The worker's handle on one process of runner.py."""

    def __init__(self, load: wire.Load, suspects: int = 0) -> None:
        # With a fixed hash seed, a function that iterates over a set repeats its calls.
        variables = {"PYTHONHASHSEED": "0", "PYTHONUNBUFFERED": "1"}
        self._process, connection = spawn("batchgen.rollouts.runner", **variables)
        with signals_held():
            self._reaper = subprocess.Popen(
                ["/bin/sh", "-c", REAPER, str(self._process.pid)],
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        link = socket.socket(fileno=os.dup(connection.fileno()))
        with connection, tempfile.TemporaryFile() as memory, suppress(ConnectionError):
            memory.truncate(Pulse.BYTES)
            self._pulse = Pulse(memory.fileno())
            self._pulse.beat(NOBODY, IMPORT_SECONDS)
            socket.send_fds(link, [b"\0"], [memory.fileno()])
            connection.send(load)
        self.channel, self._load = Channel(link), load
        self.suspects = suspects  # how many it was started for; 0 if it is shared
        self.rollouts: dict[int, wire.Start] = {}
        self.result_schema: str | None = None  # known once the function has been imported
        # A rollout that timed out may have left a thread or a program running.
        self.retired = self.sleepy = False
        self.lost: str | None = None  # why, once it has died or been given up
        self._beats, self._looked = 0, time.monotonic()
        self._slept = 0.0, self._looked  # the pulse's count, and when it was read

    @property
    def blocked(self) -> bool:
        return self.result_schema is not None and self._pulse.seen > BLOCKED_SECONDS

    @property
    def running(self) -> int:
        return self._pulse.read()[1]

    def start(self, start: wire.Start) -> None:
        self.rollouts[start.rollout] = start
        self.channel.send(start)

    def poll(self) -> list[Event]:
        died, messages = self._process.poll() is not None, list[Event]()
        for message in self.channel.receive():
            if isinstance(message, wire.Loaded):
                self.result_schema = message.result_schema
            elif isinstance(message, wire.NotLoaded):
                self.lost = f"--rollout {self._load.source.path} can't be used: {message.reason}"
                return []
            elif message.rollout in self.rollouts:
                messages.append(message)
                if isinstance(message, wire.Ended):
                    del self.rollouts[message.rollout]
                    self.retired |= message.timed_out
        if died or self._is_stuck():
            self.lost = self._describe_loss()
        elif (seconds := self._looked - self._slept[1]) > SLEEPY_SECONDS:
            self.sleepy = self._pulse.slept - self._slept[0] > SLEEPY_SHARE * seconds
            self._slept = self._pulse.slept, self._looked
        return messages

    def kill(self) -> None:
        with suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)
        for process in (self._process, self._reaper):
            with process:
                process.kill()
        self.channel.socket.close()

    def _describe_loss(self) -> str:
        code = self._process.returncode
        if self.result_schema is None:
            cause = f"it took over {IMPORT_SECONDS:g} s" if code is None else describe_exit(code)
            return f"--rollout {self._load.source.path} could not be imported: {cause}."
        if code is None:
            return wire.describe_timeout(self._load.timeout)
        return f"the rollout ended its process: {describe_exit(code)}"

    def _is_stuck(self) -> bool:
        """Interrupt a step that has used up its time, and say whether even that has not helped."""
        (beats, _, allowed), now = self._pulse.read(), time.monotonic()
        gap, before = min(now - self._looked, MOST_GAP_SECONDS), self._pulse.seen
        self._pulse.seen = still = before + gap if beats == self._beats else 0.0
        self._beats, self._looked = beats, now
        if still > allowed:
            self._process.send_signal(INTERRUPT)
        return before > max(allowed, 0) + INTERRUPT_SECONDS and still > 0


def read_result_schema(source: wire.Source) -> str:
    """Import the function in a process of its own, to check it and read its annotation."""
    process = RolloutProcess(wire.Load(source, IMPORT_SECONDS))
    try:
        while process.result_schema is None:
            if process.lost:
                raise Refusal(process.lost)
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
        self._queued: OrderedDict[int, wire.Start] = OrderedDict()
        self._suspects: deque[dict[int, wire.Start]] = deque()  # each group for one process
        self._failed_imports = 0  # since the last that worked

    @property
    def queued(self) -> int:
        """Rollouts that are waiting for a shared process, or for its import to end."""
        importing = (p for p in self._processes if p.result_schema is None and not p.suspects)
        return len(self._queued) + sum(len(process.rollouts) for process in importing)

    @property
    def held_up(self) -> int:
        """Rollouts that are stuck behind another, or are suspects that wait for a process."""
        blocked = (process.rollouts for process in self._processes if process.blocked)
        return sum(map(len, (*self._suspects, *blocked)))

    def start(self, start: wire.Start) -> None:
        self._queued[start.rollout] = start

    def answer(self, answer: wire.Answer) -> None:
        if process := self._places.get(answer.rollout):
            process.channel.send(answer)

    def abandon(self, rollout: int) -> None:
        if process := self._places.pop(rollout, None):
            del process.rollouts[rollout]
            process.channel.send(wire.Abandon(rollout))
        for waiting in (self._queued, *self._suspects):
            waiting.pop(rollout, None)

    def poll(self, waiting_for_model: Callable[[int], bool]) -> list[Event]:
        """The Ask and Ended messages so far, and a Start for each rollout that starts again."""
        events: list[Event] = []
        for process in list(self._processes):
            was_importing, messages = process.result_schema is None, process.poll()
            for ended in (message for message in messages if isinstance(message, wire.Ended)):
                del self._places[ended.rollout]
            events += messages
            if was_importing and process.result_schema is not None:
                self._failed_imports = 0
            if process.lost or (not process.rollouts and (process.suspects or process.retired)):
                self._processes.remove(process)
                process.kill()
                events += self._blame(process, waiting_for_model)
        return events

    def flush(self) -> None:
        """Hand out the rollouts that wait for a process, and send what has been queued."""
        while self._suspects and sum(p.suspects > 0 for p in self._processes) < self._width:
            if group := self._suspects.popleft():
                own = self._spawn(len(group))
                for start in group.values():
                    self._place(start, own)
        while self._queued and (process := self._shared_process()):
            self._place(self._queued.popitem(last=False)[1], process)
        for process in self._processes:
            process.channel.flush()

    def wait(self, seconds: float) -> None:
        _wait(self._processes, seconds)

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    def _blame(self, lost: RolloutProcess, waiting_for_model: Callable[[int], bool]) -> list[Event]:
        rollouts, suspects = lost.rollouts, list[int]()
        for rollout in rollouts:
            del self._places[rollout]
        if lost.lost and lost.result_schema is None:
            # The file has been imported before, so a signal or a race may have caused this.
            self._failed_imports += 1
            if self._failed_imports >= IMPORT_TRIES * self._width:
                raise Failure(lost.lost)
            suspects = list(rollouts) if lost.suspects else []
        elif lost.suspects == 1:
            return [wire.Ended(rollout, error=lost.lost) for rollout in rollouts]
        elif lost.running != NOBODY:
            suspects = [lost.running] if lost.running in rollouts else []
        else:  # A thread did it, most likely of a rollout that waits for it.
            suspects = [r for r in rollouts if not waiting_for_model(r)] or list(rollouts)
        others = dict(rollouts)
        for first in range(min(SUSPECT_GROUPS, len(suspects))):
            self._suspects.append({r: others.pop(r) for r in suspects[first::SUSPECT_GROUPS]})
        self._queued |= others
        return list(rollouts.values())

    def _shared_process(self) -> RolloutProcess | None:
        shared = [process for process in self._processes if not process.suspects]
        usable = [process for process in shared if not (process.blocked or process.retired)]
        least = min(usable, key=lambda process: len(process.rollouts), default=None)
        awake = sum(not process.sleepy for process in usable)
        may_add = awake < self._width and len(shared) < MOST_SPARE * self._width
        return self._spawn() if may_add and (least is None or least.rollouts) else least

    def _spawn(self, suspects: int = 0) -> RolloutProcess:
        self._processes.append(process := RolloutProcess(self._load, suspects))
        return process

    def _place(self, start: wire.Start, process: RolloutProcess) -> None:
        self._places[start.rollout] = process
        process.start(start)
