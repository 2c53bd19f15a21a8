"""Reports each call that Python makes to the file system by name, and each `fsync`."""

import builtins
import io
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

CALLS = ("open", "stat", "lstat", "access", "link", "unlink", "rename", "replace", "mkdir", "rmdir")
# glibc reads a folder in pieces of this size. An entry is 19 bytes, its name, a NUL and padding.
LISTING_BYTES = 32768

Hook = Callable[[str], None]


class Listing:
    """What `os.scandir` returns, with a report for each `getdents` that it takes."""

    def __init__(self, entries: Any, hook: Hook) -> None:
        self._entries, self._hook, self._room = entries, hook, 0

    def __enter__(self) -> "Listing":
        return self

    def __exit__(self, *error: object) -> None:
        self._entries.close()

    def __iter__(self) -> Iterator[os.DirEntry[str]]:
        for entry in self._entries:
            if (size := (len(entry.name) + 27) & ~7) > self._room:
                self._hook("getdents")
                self._room = LISTING_BYTES
            self._room -= size
            yield entry
        self._hook("getdents")


@contextmanager
def reporting_calls(hook: Hook) -> Iterator[None]:
    """Call `hook` with each operation's name, just before the operation."""
    scandir = os.scandir

    def reported(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            hook(name)
            return function(*arguments, **options)

        return call

    def scan(path: Any = ".") -> Listing:
        hook("open")
        return Listing(scandir(path), hook)

    def listdir(path: Any = ".") -> list[str]:
        with scan(path) as entries:
            return [entry.name for entry in entries]

    calls = [(os, name) for name in (*CALLS, "utime", "fsync")]
    with ExitStack() as stack:
        for module, name in (*calls, (io, "open"), (io, "FileIO"), (builtins, "open")):
            replacement = reported("open" if name == "FileIO" else name, getattr(module, name))
            stack.enter_context(mock.patch.object(module, name, replacement))
        stack.enter_context(mock.patch.multiple(os, scandir=scan, listdir=listdir))
        yield
