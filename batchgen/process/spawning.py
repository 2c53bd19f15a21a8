"""Starts a Python process that has a pipe to its parent and dies with it."""

import ctypes
import gc
import os
import pkgutil
import resource
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing import Pipe
from multiprocessing.connection import Connection

from batchgen.process.signals import signals_held

PR_SET_PDEATHSIG = 1
# Used under `ulimit -v`, since the default allocators reserve gigabytes of address space.
FRUGAL_ALLOCATORS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}

# This replaces multiprocessing's spawn, whose helper process Slurm's signals would kill.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from batchgen.process.spawning import attach; "
    "pipe = attach(int(sys.argv[1]), int(sys.argv[2])); from {module} import main; main(pipe)"
)


def spawn(module: str, **variables: str) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Run `module.main(pipe)` in a new process, which starts with the stop signals blocked."""
    ours, theirs = Pipe()
    arguments = [str(theirs.fileno()), str(os.getpid()), *sys.path]
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    with theirs, signals_held():
        process = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP.format(module=module), *arguments],
            stdin=subprocess.DEVNULL,
            env=(FRUGAL_ALLOCATORS if limited else {}) | dict(os.environ) | variables,
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def attach(descriptor: int, parent: int) -> Connection:
    """In the child: ask to be killed when the parent dies, and open the pipe to it."""
    # An orphan would keep its GPU and its chunks. Off Linux it only ends at its next message.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()
    return Connection(descriptor)


def import_entry(name: str) -> Callable[..., None]:
    """Import "module:function", then freeze the GC so that it never rescans torch's objects."""
    gc.disable()
    entry = pkgutil.resolve_name(name)
    gc.freeze()
    gc.enable()
    return entry


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it got a signal: {signal.strsignal(-code)}" if code < 0 else f"it exited with {code}"
