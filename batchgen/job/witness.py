"""A throwaway request that shows an engine to work, so that rows can be blamed for a crash."""

import random

from batchgen.engine.request import Request, Sample
from batchgen.job.chats import BadPrompt
from batchgen.job.prompts import Prompter
from batchgen.job.reader import RowReader

CANDIDATES = 20


def find_witness(
    reader: RowReader, prompter: Prompter, rows: int, avoid: frozenset[int]
) -> Request | None:
    """A sample of any usable row of the input, finished or not."""
    for row in random.sample(range(rows), min(rows, CANDIDATES)):
        if row in avoid:
            continue
        try:
            prompt = prompter.prompt(next(prompter.rows(reader.read(range(row, row + 1)))))
        except BadPrompt:
            continue
        return prompter.request(row, 0, prompt, Sample())
    return None
