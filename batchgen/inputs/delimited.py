"""Reads CSV and TSV. Every cell stays text: a guessed type would turn 007 into 7."""

import csv
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice
from pathlib import Path

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.staging import Block, in_blocks
from batchgen.inputs.text_files import MOST_CHARACTERS, open_text, read_lines

log = logging.getLogger(__name__)

SAMPLED_LINES = 100
NO_DELIMITER = "\uffff"  # a code point that Unicode keeps out of text


def read_delimited(path: Path, usual: str, edition: int) -> Iterator[Block]:
    """Yield a file's rows in blocks. `usual` is the delimiter that its suffix implies."""
    with open_text(path) as file:
        records = _records(read_lines(file, path), path, usual, edition)
        if (first := next(records, None)) is None:
            return
        names = _column_names(first[1], path)
        if edition > 1 and len(names) > 1:
            records = _without_headers(records, first[1], path)

        def convert(rows: list[list[str]]) -> pa.Table:
            return pa.table(
                [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)], names
            )

        rows = _rows(records, len(names), path)
        yield from in_blocks(rows, lambda row: sum(map(len, row)), convert)


def _records(
    lines: Iterator[str], path: Path, usual: str, edition: int
) -> Iterator[tuple[int, list[str]]]:
    """Detect the delimiter, and yield each record with the number of the line it starts on."""
    skipped, header = next(dropwhile(lambda pair: pair[1].isspace(), enumerate(lines)), (0, ""))
    if hint := re.fullmatch(r"sep=(.)\n", header):
        delimiter, skipped = hint[1], skipped + 1
    else:
        # Spreadsheets save with semicolons where the decimal mark is a comma.
        bare = re.sub(r'"[^"]*"', "", header)
        delimiter = max((usual, ";", "\t", ","), key=bare.count) if usual == "," else usual
        sample = list(islice(lines, SAMPLED_LINES)) if delimiter not in bare else []
        if edition > 1 and delimiter == "," and sample and _commas_are_text(sample, path):
            delimiter = NO_DELIMITER
        lines = chain([header], sample, lines)
    csv.field_size_limit(MOST_CHARACTERS)
    # Spaces after a delimiter are skipped only if the header is written that way, as in "a, b".
    spaced = header.count(delimiter + " ") == header.count(delimiter) > 0
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = skipped + 1
    try:
        for record in reader:
            if len(record) > 1 or (record and not record[0].isspace()):
                yield line, record
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"{path}, line {line}: a quoted cell is not closed properly ({error}). A cell that "
            "starts with a quote must be in quotes, with those inside it doubled."
        ) from error


def _commas_are_text(lines: list[str], path: Path) -> bool:
    """Judge the lines under a header of one name.

    If they end in a table of several columns, the header is likely a title. Otherwise the file has
    one column: a spreadsheet that separates by semicolons does not quote its commas.
    """
    widths: list[int] = []
    with suppress(csv.Error):
        widths = [len(row) for row in csv.reader(lines) if "".join(row).strip()]
    rest = list(dropwhile(lambda width: width == 1, widths))
    if len(set(rest)) == 1 and (len(rest) > 1 or rest == widths):
        return False
    if rest:
        log.warning("The header of %s names one column, so its commas are read as text", path)
    return True


def _without_headers(
    records: Iterator[tuple[int, list[str]]], header: list[str], path: Path
) -> Iterator[tuple[int, list[str]]]:
    """Files that were joined end to end have their header at each seam."""
    rest = header[1:]
    for line, cells in records:
        # Behind a byte order mark, a quote is read as text.
        if cells[1:] == rest and cells[0].lstrip("\ufeff").strip('"') == header[0]:
            log.warning("%s, line %d repeats the header, and is left out", path, line)
        else:
            yield line, cells


def _column_names(header: list[str], path: Path) -> list[str]:
    names = [name.strip() for name in header]
    while names and not names[-1]:
        names.pop()
    # pandas leaves its index without a name.
    names = [name or f"column_{number}" for number, name in enumerate(names)]
    if not names or len(set(names)) < len(names):
        raise Refusal(f"The first line of {path} must give each column a name of its own.")
    return names


def _rows(records: Iterator[tuple[int, list[str]]], width: int, path: Path) -> Iterator[list[str]]:
    """Check each row's width, and drop the trailing empty cells and rows that spreadsheets add."""
    empty = 0
    for line, cells in records:
        if not any(cells):
            empty += 1
            continue
        if len(cells) < width or any(cells[width:]):
            raise Refusal(
                f"{path}, line {line}: the row has {len(cells)} cells, and the header {width}. "
                "The first line must name the columns, with no title or comment above it, and a "
                "cell that holds the delimiter must be in quotes."
            )
        yield from ([""] * width for _ in range(empty))
        yield cells[:width]
        empty = 0
