"""Reads files as UTF-8 text, and documents as rows."""

import errno
import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.files import COMPRESSIONS, printable
from batchgen.inputs.staging import Block, in_blocks

# The size limit of a line, a CSV cell, a JSON array or a document.
MOST_CHARACTERS = 2**28
# Errors that are the name's fault. Any other may pass, so it is no reason to refuse the input.
UNREADABLE = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a file as UTF-8, decompressing by its suffix. Any line ending reads as a line feed."""
    try:
        # Python opens it, since Arrow takes only names in UTF-8, and expands some.
        with path.open("rb") as stored:
            codec = COMPRESSIONS.get(path.suffix)
            stream = pa.input_stream(stored, compression=codec) if codec else stored
            with io.TextIOWrapper(stream, encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError as error:
        raise _not_utf8(path) from error
    except OSError as error:
        if error.errno not in (None, *UNREADABLE):
            raise
        raise Refusal(f"Can't read {path}: {error}") from error


def read_lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(MOST_CHARACTERS + 1):
        yield _checked(line, path, "has a line")


def read_text(path: Path) -> str:
    """Read a whole file. A setting may name it from the home folder, as in ~/schema.json."""
    with open_text(Path(os.path.expanduser(path))) as file:  # noqa: PTH111 (raises for ~nobody)
        return _checked(file.read(MOST_CHARACTERS + 1), path, "is a text")


def read_documents(paths: Sequence[Path], root: Path) -> Iterator[Block]:
    rows = ({"path": printable(path.relative_to(root)), "text": read_text(path)} for path in paths)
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
