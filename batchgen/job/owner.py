"""Names a process, so that another on the same machine can tell that it has died."""

import os
import socket
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

import psutil


@cache
def _pid_space() -> str:
    """The scope in which a process id means one process: this boot and this PID namespace."""
    if not psutil.LINUX:
        return f"{socket.gethostname()} {psutil.boot_time()}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot} {Path('/proc/self/ns/pid').readlink()}"


@dataclass(frozen=True)
class Owner:
    host: str
    pid_space: str
    pid: int

    @classmethod
    def this_process(cls) -> Self:
        return cls(socket.gethostname(), _pid_space(), os.getpid())

    @property
    def known_dead(self) -> bool:
        """False for any process that can't be seen from here."""
        if self.pid_space != _pid_space():
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True
        except psutil.AccessDenied:
            return False
