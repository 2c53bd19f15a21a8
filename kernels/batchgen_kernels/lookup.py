"""The twin of n-gram lookup."""

import torch
from torch import Tensor

RANKED_MATCH = 8  # Longer matches count as equal in the search.
LONGEST_MATCH = 32


def lookup(
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32; 0 skips the slot
    count: int,
) -> tuple[Tensor, Tensor]:  # drafts [slots, count] and match [slots], int32
    """Find the longest earlier match of each slot's last tokens, and copy what followed it.

    Of equal matches the latest wins. A copy that reaches the end goes on with its own output,
    which continues a loop. Without a match, both results are 0.
    """
    known = length.long()[:, None]
    ends = torch.arange(max(int(known.max()), 1), device=tokens.device)
    matching = ends < known - 1
    matches = torch.zeros_like(matching, dtype=torch.int32)
    for back in range(RANKED_MATCH):
        wanted = tokens.gather(1, (known - 1 - back).clamp(min=0))
        matching &= (tokens[:, : len(ends)].roll(back, 1) == wanted) & (ends >= back)
        matches += matching
    best = (matches.long() * len(ends) + ends).amax(1, keepdim=True)
    match, source = best // len(ends), best % len(ends) + 1
    places = source + torch.arange(count, device=tokens.device) % (known - source).clamp(min=1)
    drafts = tokens.gather(1, places * (match > 0)) * (match > 0)
    ages = torch.arange(1, LONGEST_MATCH + 1, device=tokens.device)
    earlier, latest = (tokens.gather(1, (end - ages).clamp(min=0)) for end in (source, known))
    same = (earlier == latest) & (ages <= source) & (match > 0)
    return drafts, same.cumprod(1).sum(1, dtype=torch.int32)
