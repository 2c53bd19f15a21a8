"""Starts a Python process that has a line to its parent, and ends with it."""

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
# For a limited address space, of which the usual allocators reserve gigabytes.
FRUGAL_ALLOCATORS = {"ARROW_DEFAULT_MEMORY_POOL": "system", "MALLOC_ARENA_MAX": "2"}

# Not multiprocessing's spawn, whose helper process would be killed by Slurm's signals.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[3:]; from batchgen.process.spawning import attach; "
    "line = attach(int(sys.argv[1]), int(sys.argv[2])); from {module} import main; main(line)"
)


def spawn(module: str) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Run the module's `main`. The stop signals stay blocked there until it takes them."""
    ours, theirs = Pipe()
    arguments = [str(theirs.fileno()), str(os.getpid()), *sys.path]
    limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    with theirs, signals_held():
        process = subprocess.Popen(
            [sys.executable, "-c", BOOTSTRAP.format(module=module), *arguments],
            stdin=subprocess.DEVNULL,
            env=(FRUGAL_ALLOCATORS if limited else {}) | dict(os.environ),
            pass_fds=[theirs.fileno()],
        )
    return process, ours


def attach(descriptor: int, parent: int) -> Connection:
    # An orphan would keep its GPU and its chunks. Without this call it ends at its next message.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit()
    return Connection(descriptor)


def import_entry(name: str) -> Callable[..., None]:
    """Python's collector would go through torch's objects again and again, also between steps."""
    gc.disable()
    entry = pkgutil.resolve_name(name)
    gc.freeze()
    gc.enable()
    return entry


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    return f"it got a signal: {signal.strsignal(-code)}" if code < 0 else f"it exited with {code}"
