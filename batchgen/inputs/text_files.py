"""Reads files as UTF-8 text, and documents as rows."""

import errno
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.staging import Block, in_blocks

# The size limit of a line, a CSV cell, a JSON array or a document.
MOST_CHARACTERS = 2**28


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as UTF-8, decompressing by its suffix. Any line ending reads as a line feed."""
    try:
        with io.TextIOWrapper(pa.input_stream(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    except OSError as error:
        if error.errno not in (None, errno.ENOENT, errno.EACCES):
            raise
        raise Refusal(f"Can't read {path}: {error}") from error


def read_lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MOST_CHARACTERS + 1):
        yield _checked(line, path, "has a line")


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return _checked(file.read(MOST_CHARACTERS + 1), path, "is a text")


def read_documents(paths: Sequence[Path], root: Path) -> Iterator[Block]:
    rows = ({"path": path.relative_to(root).as_posix(), "text": read_text(path)} for path in paths)
    return in_blocks(rows, lambda row: len(row["text"]), pa.Table.from_pylist)


def _checked(text: str, path: Path, what: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise Refusal(f"{path} {what} of over {MOST_CHARACTERS:,} characters, the limit.")
    # UTF-16 without a byte order mark is valid UTF-8 as long as it is ASCII.
    if "\0" in text[:2]:
        raise _not_utf8(path)
    return text


def _not_utf8(path: Path) -> Refusal:
    return Refusal(
        f"{path} is not UTF-8 text. It may be in UTF-16 or a Windows encoding. Save it again as "
        'UTF-8, which in Excel is "CSV UTF-8".'
    )
