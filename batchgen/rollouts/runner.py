"""A process that runs many rollouts on one event loop, apart from the engine's own process.

It times each step of a rollout's tasks, so that one that blocks the loop uses up its own timeout
and nobody else's. pool.py is the other end.
"""

import asyncio
import os
import pickle
import signal
import socket
import time
import traceback
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from batchgen.process.signals import SIGNALS
from batchgen.rollouts import wire
from batchgen.rollouts.function import OWN_FOLDER, RolloutFunction, describe_error
from batchgen.rollouts.llm import LLM, Call, CallError, Reply
from batchgen.rollouts.wire import INTERRUPT, NOBODY, Channel, Pulse

TICK_SECONDS = 0.1
# Time that nobody has seen pass may be a suspension of the job, and counts as at most this.
MOST_UNSEEN_SECONDS = 0.5
# asyncio's default is a few threads, and a rollout would time out while it waited for one.
MOST_THREADS = 4096
# Turns of the event loop between two answers to one rollout, for its tasks to act on the first.
SETTLING_TURNS = 12
ACQUIRING = (asyncio.Semaphore.acquire.__code__, asyncio.Lock.acquire.__code__)

Task = asyncio.Task[Any]


@dataclass(eq=False)
class Rollout:
    id: int
    seconds: float = 0.0  # its own time: running, or waiting for anything but the model or a lock
    main: Task | None = None
    tasks: dict[Task, Task | None] = field(default_factory=dict)  # each with the one that made it
    calls: dict[int, asyncio.Future[wire.Answer]] = field(default_factory=dict)  # by ticket
    answers: dict[int, wire.Answer] = field(default_factory=dict)  # that wait for their turn
    answering: bool = False  # whether the next answer has been scheduled
    answered: list[int] = field(default_factory=list)  # the tickets whose answers it got
    blocked_at: str = ""  # where it was interrupted
    _queueing: bool | None = None

    def waits_for_lock(self) -> bool:
        """Whether all its tasks wait for a Semaphore or a Lock, or for their own tasks that do."""
        if self._queueing is None:
            self._queueing = all(map(_is_acquiring, self.tasks.keys() - self.tasks.values()))
        return self._queueing

    def has_run(self, seconds: float) -> None:
        self.seconds, self._queueing = self.seconds + seconds, None

    def remove_task(self, task: Task) -> None:
        del self.tasks[task]
        self._queueing = None


def _is_acquiring(task: Task) -> bool:
    coroutine: Any = task.get_coro()
    while (code := getattr(coroutine, "cr_code", None)) and code not in ACQUIRING:
        coroutine = coroutine.cr_await
    return code is not None


class Interrupted(BaseException):
    """Raised inside a rollout that blocks the loop past its timeout."""


owner: ContextVar[Rollout] = ContextVar("owner")  # A rollout's own tasks inherit it.


class Timed(Coroutine[Any, Any, Any]):
    """A coroutine each of whose steps goes through `run`."""

    def __init__(self, inner: Any, run: Callable[..., Any]) -> None:
        self._inner, self._run = inner, run

    def send(self, value: Any) -> Any:
        return self._run(self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._run(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def __getattr__(self, name: str) -> Any:
        """anyio, which httpx is built on, inspects a task's coroutine."""
        return getattr(self._inner, name)


class Runner:
    def __init__(
        self, channel: Channel, pulse: Pulse, function: RolloutFunction, timeout: float
    ) -> None:
        self._channel, self._pulse, self._function = channel, pulse, function
        self._timeout, self._pid = timeout, os.getpid()
        self._loop = asyncio.new_event_loop()
        self._rollouts: dict[int, Rollout] = {}
        self._tickets = count()
        self._running: Rollout | None = None
        self._step_began = self._idle_since = time.monotonic()

    def run(self) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        loop.set_task_factory(self._new_task)
        loop.set_default_executor(ThreadPoolExecutor(MOST_THREADS))
        loop.add_reader(self._channel.socket, self._receive)
        signal.signal(INTERRUPT, self._interrupt)
        self._send(wire.Loaded(self._function.result_schema))
        self._tick()
        while not self._channel.closed:
            # A task that raises one of these stops the loop, though whoever awaits it gets it too.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    def _receive(self) -> None:
        for message in self._channel.receive():
            if isinstance(message, wire.Start):
                self._rollouts[message.rollout] = started = Rollout(message.rollout)
                (context := Context()).run(owner.set, started)
                started.main = context.run(self._loop.create_task, self._roll_out(started, message))
            elif (rollout := self._rollouts.get(message.rollout)) is None:
                continue
            elif isinstance(message, wire.Abandon):
                self._forget(rollout)
            elif message.ticket in rollout.calls:
                rollout.answers[message.ticket] = message
                self._schedule_answer(rollout)
        if self._channel.closed:
            self._loop.stop()

    async def _roll_out(self, rollout: Rollout, start: wire.Start) -> None:
        try:
            llm = LLM(partial(self._ask, rollout), start.seed)
            value = await self._function.call(start.indices | pickle.loads(start.cells), llm)
            ended = wire.Ended(rollout.id, None if value is None else self._function.encode(value))
        except BaseException as error:  # `sys.exit()` too ends only its own sample.
            self._exit_if_forked(error)
            ended = wire.Ended(rollout.id, error=describe_error(error))
        self._end(rollout, self._timed_out(rollout) if rollout.blocked_at else ended)

    async def _ask(self, rollout: Rollout, call: Call) -> list[Reply]:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("generate() must be awaited on the rollout's own event loop")
        if rollout.id not in self._rollouts:
            if owner.get(None) is rollout:  # A task that it left behind must not try again.
                raise asyncio.CancelledError
            raise RuntimeError("generate() was called after this LLM's sample had ended")
        future = rollout.calls[ticket := next(self._tickets)] = self._loop.create_future()
        self._send(wire.Ask(rollout.id, ticket, call))
        try:
            answer: wire.Answer = await future
        finally:
            del rollout.calls[ticket]
            self._schedule_answer(rollout)
        rollout.answered.append(ticket)
        if answer.error is not None:
            raise CallError(answer.error)
        return answer.replies

    def _schedule_answer(self, rollout: Rollout) -> None:
        """Calls return one by one, in the order in which they were made.

        The engine's order depends on its speed and on what was saved, so no function may see it.
        """
        if not rollout.answering and next(iter(rollout.calls), None) in rollout.answers:
            rollout.answering = True
            self._answer(rollout, SETTLING_TURNS)

    def _answer(self, rollout: Rollout, turns: int) -> None:
        if turns:
            self._loop.call_soon(self._answer, rollout, turns - 1)
            return
        rollout.answering, oldest = False, next(iter(rollout.calls), -1)
        if (answer := rollout.answers.pop(oldest, None)) and not rollout.calls[oldest].done():
            rollout.calls[oldest].set_result(answer)

    def _end(self, rollout: Rollout, ended: wire.Ended) -> None:
        if rollout.id in self._rollouts:
            self._send(ended._replace(answered=rollout.answered))
            self._forget(rollout)

    def _forget(self, rollout: Rollout) -> None:
        """Tasks that it left behind may serve a client that others share, so they go on."""
        del self._rollouts[rollout.id]
        for waiting in filter(None, (*rollout.calls.values(), rollout.main)):
            waiting.cancel()

    def _send(self, message: object) -> None:
        self._exit_if_forked()
        self._channel.send(message)
        self._flush()

    def _flush(self) -> None:
        if self._channel.flush():
            self._loop.remove_writer(self._channel.socket)
        else:
            self._loop.add_writer(self._channel.socket, self._flush)

    def _exit_if_forked(self, error: BaseException | None = None) -> None:
        """A child that a function has forked must not go on as a second copy of this process."""
        if os.getpid() != self._pid:
            code = (error.code or 0) if isinstance(error, SystemExit) else 1
            os._exit(code if isinstance(code, int) else 1)

    def _new_task(self, loop: Any, coroutine: Any, **options: Any) -> Task:
        if (rollout := owner.get(None)) is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        task = asyncio.Task(Timed(coroutine, partial(self._step, rollout)), loop=loop, **options)
        rollout.tasks[task] = asyncio.current_task(loop)
        task.add_done_callback(rollout.remove_task)
        return task

    def _step(self, rollout: Rollout, resume: Callable[..., Any], *arguments: Any) -> Any:
        if rollout.id not in self._rollouts and not rollout.blocked_at:
            rollout.seconds = 0.0  # A task that serves a shared client may run for the whole job.
        self._step_began, self._running, cpu = time.monotonic(), rollout, time.thread_time()
        self._pulse.beat(rollout.id, self._timeout - rollout.seconds)
        try:
            return resume(*arguments)
        finally:
            self._running = None
            self._exit_if_forked()
            rollout.has_run(seconds := self._step_seconds())
            self._idle_since += time.monotonic() - self._step_began
            self._pulse.beat(NOBODY, self._timeout)
            if time.thread_time() - cpu < seconds / 10:
                self._pulse.slept += seconds

    def _step_seconds(self) -> float:
        return min(time.monotonic() - self._step_began, self._pulse.seen + MOST_UNSEEN_SECONDS)

    def _tick(self) -> None:
        """Charge the time outside all steps to each rollout that waits for something of its own."""
        now, rollouts = time.monotonic(), list(self._rollouts.values())
        idle, self._idle_since = min(now - self._idle_since, MOST_UNSEEN_SECONDS), now
        self._pulse.beat(NOBODY, self._timeout)
        queueing = {r for r in rollouts if not r.calls and r.waits_for_lock()}
        deadlocked = len(queueing) == len(rollouts)
        for rollout in rollouts:
            if deadlocked or not (rollout.calls or rollout in queueing):
                rollout.seconds += idle
            if rollout.seconds > self._timeout:
                self._end(rollout, self._timed_out(rollout))
        self._loop.call_later(TICK_SECONDS, self._tick, context=Context())

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        rollout = self._running
        if not rollout or rollout.seconds + self._step_seconds() <= self._timeout:
            return
        stack = traceback.extract_stack(frame)
        own = max(i for i, entry in enumerate(stack) if entry.filename.startswith(OWN_FOLDER))
        # Our own code may be halfway through a message. The worker will signal again.
        if inside := stack[own + 1 :]:
            rollout.blocked_at = "\n" + "".join(traceback.format_list(inside[-10:]))
            raise Interrupted

    def _timed_out(self, rollout: Rollout) -> wire.Ended:
        error = wire.describe_timeout(self._timeout) + rollout.blocked_at.rstrip()
        return wire.Ended(rollout.id, error=error, timed_out=True)


def main(connection: Connection) -> None:
    os.setpgid(0, 0)  # So the programs that a rollout starts can be ended with this process.
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(INTERRUPT, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    os.set_inheritable(connection.fileno(), False)
    link = socket.socket(fileno=connection.fileno())
    pulse, load = Pulse(socket.recv_fds(link, 1, 1)[1][0]), connection.recv()
    try:
        function = RolloutFunction(load.source)
    except BaseException as error:
        (channel := Channel(link)).send(wire.NotLoaded(describe_error(error)))
        link.setblocking(True)
        channel.flush()
    else:
        Runner(Channel(link), pulse, function, load.timeout).run()
    os._exit(0)  # without waiting for the user's threads
