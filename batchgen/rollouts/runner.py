"""A process that runs many rollouts on one event loop, apart from the engine's own process.

It times each step of a rollout's tasks, so that one that blocks the loop uses up its own timeout
and nobody else's. pool.py is the other end.
"""

import asyncio
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from multiprocessing.connection import Connection
from types import FrameType
from typing import Any

from batchgen.process.signals import SIGNALS
from batchgen.rollouts import wire
from batchgen.rollouts.function import RolloutFunction, describe_error
from batchgen.rollouts.llm import LLM, Call, CallError, Reply
from batchgen.rollouts.wire import INTERRUPT, NOBODY, Channel, Pulse

TICK_SECONDS = 0.1
# asyncio's default is a few threads, and a rollout would time out while it waited for one.
MOST_THREADS = 4096


@dataclass(eq=False)
class Rollout:
    id: int
    seconds: float = 0.0  # its own time: running, or waiting for anything but the model
    calls: dict[int, "asyncio.Future[list[Reply]]"] = field(default_factory=dict)  # by ticket
    task: "asyncio.Task[None] | None" = None
    blocked_at: str = ""  # where it was interrupted


class Interrupted(BaseException):
    """Raised inside a rollout that blocks the loop past its timeout."""


owner: ContextVar[Rollout] = ContextVar("owner")  # A rollout's own tasks inherit it.


class Timed(Coroutine[Any, Any, Any]):
    """A coroutine each of whose steps goes through `run`."""

    def __init__(self, inner: Any, run: Callable[..., Any]) -> None:
        self._inner, self._run = inner, run

    def send(self, value: Any) -> Any:
        return self._run(self._inner.send, value)

    def throw(self, *error: Any) -> Any:  # type: ignore[override]
        return self._run(self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()


class Runner:
    def __init__(
        self, channel: Channel, pulse: Pulse, function: RolloutFunction, timeout: float
    ) -> None:
        self._channel, self._pulse, self._function = channel, pulse, function
        self._timeout = timeout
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
        loop.run_forever()

    def _receive(self) -> None:
        for message in self._channel.receive():
            if isinstance(message, wire.Start):
                self._rollouts[message.rollout] = started = Rollout(message.rollout)
                (context := Context()).run(owner.set, started)
                started.task = context.run(self._loop.create_task, self._roll_out(started, message))
            elif (rollout := self._rollouts.get(message.rollout)) is None:
                continue
            elif isinstance(message, wire.Abandon):
                self._forget(rollout)
            elif (future := rollout.calls.get(message.ticket)) and not future.done():
                if message.error is None:
                    future.set_result(message.replies)
                else:
                    future.set_exception(CallError(message.error))
        if self._channel.closed:
            self._loop.stop()

    async def _roll_out(self, rollout: Rollout, start: wire.Start) -> None:
        try:
            value = await self._function.call(
                start.row, LLM(partial(self._ask, rollout), start.seed)
            )
            ended = wire.Ended(rollout.id, None if value is None else self._function.encode(value))
        except BaseException as error:  # `sys.exit()` too ends only its own sample.
            ended = wire.Ended(rollout.id, error=describe_error(error))
        self._end(rollout, self._timed_out(rollout) if rollout.blocked_at else ended)

    async def _ask(self, rollout: Rollout, call: Call) -> list[Reply]:
        if asyncio.get_running_loop() is not self._loop:
            raise RuntimeError("generate() must be awaited on the rollout's own event loop")
        if self._rollouts.get(rollout.id) is not rollout:
            raise RuntimeError("generate() was called after this LLM's sample had ended")
        future = rollout.calls[ticket := next(self._tickets)] = self._loop.create_future()
        self._send(wire.Ask(rollout.id, ticket, call))
        try:
            return await future
        finally:
            del rollout.calls[ticket]

    def _end(self, rollout: Rollout, ended: wire.Ended) -> None:
        if self._rollouts.get(rollout.id) is rollout:
            self._send(ended)
            self._forget(rollout)

    def _forget(self, rollout: Rollout) -> None:
        """Tasks that it left behind may serve a client that others share, so they go on."""
        del self._rollouts[rollout.id]
        for waiting in filter(None, (*rollout.calls.values(), rollout.task)):
            waiting.cancel()

    def _send(self, message: object) -> None:
        self._channel.send(message)
        self._flush()

    def _flush(self) -> None:
        if self._channel.flush():
            self._loop.remove_writer(self._channel.socket)
        else:
            self._loop.add_writer(self._channel.socket, self._flush)

    def _new_task(self, loop: Any, coroutine: Any, **options: Any) -> "asyncio.Task[Any]":
        if (rollout := owner.get(None)) is not None:
            coroutine = Timed(coroutine, partial(self._step, rollout))
        return asyncio.Task(coroutine, loop=loop, **options)

    def _step(self, rollout: Rollout, resume: Callable[..., Any], *arguments: Any) -> Any:
        self._step_began, self._running = time.monotonic(), rollout
        self._pulse.beat(rollout.id, self._timeout - rollout.seconds)
        try:
            return resume(*arguments)
        finally:
            self._running = None
            self._pulse.beat(NOBODY, self._timeout)
            rollout.seconds += (seconds := time.monotonic() - self._step_began)
            self._idle_since += seconds

    def _tick(self) -> None:
        """Charge the time outside all steps to each rollout that is not waiting for the model."""
        now = time.monotonic()
        # The cap keeps a suspended job from timing out.
        idle, self._idle_since = min(now - self._idle_since, 5 * TICK_SECONDS), now
        self._pulse.beat(NOBODY, self._timeout)
        for rollout in list(self._rollouts.values()):
            rollout.seconds += 0 if rollout.calls else idle
            if rollout.seconds > self._timeout:
                self._end(rollout, self._timed_out(rollout))
        self._loop.call_later(TICK_SECONDS, self._tick, context=Context())

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        rollout = self._running
        if rollout and rollout.seconds + time.monotonic() - self._step_began > self._timeout:
            own = os.path.dirname(__file__)  # noqa: PTH120
            stack = traceback.extract_stack(frame)
            inside = max(i for i, entry in enumerate(stack) if entry.filename.startswith(own)) + 1
            rollout.blocked_at = "\n" + "".join(traceback.format_list(stack[inside:][-10:]))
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
    sys.stdout.flush()
    os._exit(0)  # without waiting for the user's threads
