"""A throwaway request that shows an engine to work, so that rows can be blamed for a crash."""

import random
from dataclasses import replace

from batchgen.engine.request import Request, Sample
from batchgen.job.chats import BadPrompt
from batchgen.job.prompts import Prompter
from batchgen.job.reader import RowReader

WITNESS_TOKENS = 16
CANDIDATES = 20


def find_witness(
    reader: RowReader, prompter: Prompter, rows: int, avoid: frozenset[int]
) -> Request | None:
    """A short sample of any usable row of the input, finished or not."""
    for row in random.sample(range(rows), min(rows, CANDIDATES)):
        if row in avoid:
            continue
        try:
            prompt = prompter.encode(
                reader.read(range(row, row + 1))[prompter.recipe.prompt_column][0]
            )
            prompter.check_length(prompt)
        except BadPrompt:
            continue
        request = prompter.request(row, 0, prompt, Sample())
        return replace(request, max_tokens=min(request.max_tokens, WITNESS_TOKENS))
    return None
