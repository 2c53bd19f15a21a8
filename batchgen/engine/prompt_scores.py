"""The host's part in --prompt-logprobs: which positions a step scores, and whose they are."""

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.load import Chunk
from batchgen.engine.plan import ScoredSpan
from batchgen.engine.request import Request


def scored_spans(
    chunks: list[Chunk],
    admitted: list[int],
    prompt_length: NDArray[np.int32],  # [slots]
) -> list[ScoredSpan]:
    """A request's first step also reports the positions that it found in the prefix cache."""
    spans, new = [], set(admitted)
    for slot, start, end, _ in chunks:
        last = int(prompt_length[slot]) - 1
        if slot in new or start < last:
            spans.append(ScoredSpan(slot, 0 if slot in new else start, start, min(end, last)))
    return spans


def add_prompt_logprobs(
    scored: list[tuple[Request, ScoredSpan]], values: NDArray[np.float32]
) -> None:
    """A request that was preempted or resumed has some of them already, and gets them again."""
    for request, span in scored:
        own, values = np.split(values, [span.end - span.first])
        request.sample.prompt_logprobs[span.first : span.end] = own.tolist()
        if not span.first:
            request.sample.prompt_token_ids = request.prompt.tolist()
