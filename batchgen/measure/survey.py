"""Builds the prompts of a sample of a job's rows."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from batchgen.job.chats import BadPrompt
from batchgen.job.prompts import Prompt, Prompter
from batchgen.job.reader import RowReader

# Runs of consecutive rows, since reaching a row can mean decoding its whole row group.
RUNS, RUN_ROWS = 50, 100


@dataclass
class Survey:
    rows: int = 0
    first: list[Prompt | BadPrompt] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)  # of the prompts that can be generated
    limits: list[int] = field(default_factory=list)  # of their completions
    cramped: int = 0  # with less room than their limit
    cut: int = 0
    failures: Counter[str] = field(default_factory=Counter)  # by their message without its numbers
    examples: dict[str, str] = field(default_factory=dict)
    kept_bytes: int = 0  # compressed


def survey_rows(
    reader: RowReader, prompter: Prompter, rows: int, kept: list[str], shown: int
) -> Survey:
    """All the rows, or evenly spaced runs of them. `kept` are the columns that the output keeps."""
    survey, recipe, codec = Survey(), prompter.recipe, pa.Codec("zstd")
    whole = rows <= RUNS * RUN_ROWS
    for start in (
        range(0, rows, RUN_ROWS) if whole else np.linspace(0, rows - RUN_ROWS, RUNS, dtype=int)
    ):
        table = reader.read(range(start, min(start + RUN_ROWS, rows)))
        for row, cells in enumerate(prompter.rows(table), start):
            outcome: Prompt | BadPrompt
            try:
                outcome = prompt = prompter.prompt(cells)
                room = recipe.max_model_len - len(prompt.tokens)
                survey.lengths.append(len(prompt.tokens))
                survey.limits.append(min(prompt.settings.max_tokens, room))
                survey.cramped += room < prompt.settings.max_tokens
                survey.cut += prompt.cut_characters > 0
            except BadPrompt as error:
                outcome, kind = error, re.sub(r"(over )?\d+", "", str(error))
                survey.failures[kind] += 1
                survey.examples.setdefault(kind, f"row {row}: {error}")
            if row < shown:
                survey.first.append(outcome)
        survey.rows += len(table)
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.select(kept).schema) as writer:
            writer.write_table(table.select(kept))
        survey.kept_bytes += codec.compress(stream.getvalue()).size
    return survey
