"""What passes between a worker and a process that runs rollouts: messages, and a pulse."""

import mmap
import pickle
import signal
import socket
from typing import Any, NamedTuple

from batchgen.rollouts.llm import Call, Reply

HEADER_BYTES = 8
NOBODY = -1
INTERRUPT = signal.SIGUSR2  # from the worker, when a rollout has blocked its process for too long


class Source(NamedTuple):
    """The user's file as it was when this run began, so that an edit can't reach half of it."""

    path: str
    text: str
    function: str


class Load(NamedTuple):
    source: Source
    timeout: float


class Loaded(NamedTuple):
    result_schema: str


class NotLoaded(NamedTuple):
    reason: str


class Start(NamedTuple):
    rollout: int  # never used twice by a worker, so that a late message reaches nobody
    indices: dict[str, int]
    cells: bytes  # pickled, so that a value that can't be read fails only its own sample
    seed: str


class Abandon(NamedTuple):
    rollout: int


class Ask(NamedTuple):
    rollout: int
    ticket: int  # unique in its process
    call: Call


class Answer(NamedTuple):
    rollout: int
    ticket: int
    replies: list[Reply]
    error: str | None = None


class Ended(NamedTuple):
    """With neither a result nor an error, the function returned None."""

    rollout: int
    result: str | None = None
    error: str | None = None
    timed_out: bool = False
    answered: list[int] | None = None  # the tickets whose answers the function got, if known


def describe_timeout(seconds: float) -> str:
    return f"the rollout took over {seconds:g} s of its own (--rollout-timeout)"


class Channel:
    """Messages over a socket that never blocks, since the other end may be stuck."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket, self.closed = connection, False
        self._incoming, self._outgoing = bytearray(), bytearray()

    def send(self, message: object) -> None:
        """Queue it until `flush`."""
        data = pickle.dumps(message)
        self._outgoing += len(data).to_bytes(HEADER_BYTES) + data

    def flush(self) -> bool:
        """Write what the socket takes, and return whether nothing is left."""
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing)]
        except BlockingIOError:
            return False
        except OSError:  # `receive` will find that the other end has gone.
            self._outgoing.clear()
        return True

    def receive(self) -> list[Any]:
        try:
            while data := self.socket.recv(2**18):
                self._incoming += data
            self.closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.closed = True
        messages, buffer = [], self._incoming
        while len(buffer) >= (end := HEADER_BYTES + int.from_bytes(buffer[:HEADER_BYTES])):
            messages.append(pickle.loads(buffer[HEADER_BYTES:end]))
            del buffer[:end]
        return messages


class Pulse:
    """Shared memory that says whose code a process is running. It outlasts a crash or a hang."""

    BYTES = 40

    def __init__(self, descriptor: int) -> None:
        self._values = memoryview(mmap.mmap(descriptor, self.BYTES)).cast("d")

    def beat(self, rollout: int, seconds: float) -> None:
        """`rollout`, or NOBODY, runs from now on, and may take this long until the next beat."""
        self._values[0] += 1
        self._values[1], self._values[2] = rollout, seconds

    def read(self) -> tuple[int, int, float]:
        """The number of beats so far, and the arguments of the last."""
        beats, rollout, seconds = self._values[:3]
        return int(beats), int(rollout), seconds

    @property
    def slept(self) -> float:
        """The seconds so far in which functions blocked the process without computing."""
        return self._values[3]

    @slept.setter
    def slept(self, seconds: float) -> None:
        self._values[3] = seconds

    @property
    def seen(self) -> float:
        """How long the worker has seen no beat. A suspension of the job adds little to that."""
        return self._values[4]

    @seen.setter
    def seen(self, seconds: float) -> None:
        self._values[4] = seconds
