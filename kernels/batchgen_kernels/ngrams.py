"""The reference of n-gram lookup."""

import torch
from torch import Tensor

RANKED_MATCH = 8  # Longer matches count as equal in the search.
LONGEST_MATCH = 32

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)  # the context lengths
WINDOW = 16
MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)
FIELD = 0xFFFFFF

# A draft's bucket is (outcome, level of the lookup's match, level of the table's odds), in base 8.
# Level 0 means that this source has nothing, so bucket 0 is no draft.
AGREED, LOOKUP_WON, TABLE_WON = 0, 1, 2
BUCKETS = 3 * 64
MATCH_LEVELS = (1, 2, 3, 4, 6, 10, 20)
ODDS_LEVELS = (1, 32, 64, 128, 256, 512, 1024)  # in 64ths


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


def learn(
    table: Tensor,  # [a power of two] int64
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32
    counts: Tensor,  # [slots] int32: how many of each slot's last tokens are new
) -> None:
    """Count each new token under each of its contexts. Of two updates at once, either may win.

    A token gives way after twice as many misses as hits. Another context wears an entry down by
    one hit, and takes it over from the last.
    """
    for step in range(int(counts.max())):
        place = (length - counts + step).long()[:, None]
        token = tokens.gather(1, place.clamp(max=tokens.shape[1] - 1)).long()
        indices, tags = _locate(table, _window(tokens, place))
        tag, held, hits, misses = _unpack(table[indices])
        ours, right = tag == tags, held == token
        hits = hits + (ours & right).long() - (~ours).long()
        misses = misses + (ours & ~right)
        replaced = (hits <= 0) | (ours & ~right & (misses > 2 * hits))
        full = (hits > 15) | (misses > 15)
        hits, misses = (hits + full) >> full.long(), misses >> full.long()
        kept = tag << 32 | held << 8 | hits << 4 | misses
        entries = (tags << 32 | token << 8 | 16 | ours).where(replaced, kept)
        new = (step < counts) & (token[:, 0] >= 0)
        table[indices[new]] = entries[new]


def guess(
    table: Tensor,  # [a power of two] int64
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32; 0 skips the slot
    copied: Tensor,  # [slots, count] int32: lookup's drafts
    match: Tensor,  # [slots] int32: lookup's match
    chance: Tensor,  # [BUCKETS] float32: how often a draft of each bucket is right
) -> tuple[Tensor, Tensor]:  # drafts and their buckets, [slots, count] int32
    """Draft token by token, from lookup or from the table's best context, whichever is likelier.

    Lookup is out once the table has overruled it. With nothing from either, the rest are zeros.
    """
    window = _window(tokens, length.long()[:, None])
    orders = window.new_tensor(ORDERS)
    match_levels, odds_levels = window.new_tensor(MATCH_LEVELS), window.new_tensor(ODDS_LEVELS)
    drafts, buckets = torch.zeros_like(copied), torch.zeros_like(copied)
    going = length > 0
    for step, copy in enumerate(copied.T):
        indices, tags = _locate(table, window)
        tag, held, hits, misses = _unpack(table[indices])
        odds = (tag == tags) * 64 * hits * orders // (misses * orders + 3)
        best = (odds * 32 + orders).argmax(1, keepdim=True)
        recalled = held.gather(1, best)[:, 0]
        strength = (odds.gather(1, best) >= odds_levels).sum(1)
        bucket = 8 * (match[:, None] >= match_levels).sum(1) + strength
        conflict = (match > 0) & (strength > 0) & (recalled != copy)
        overruled = conflict & (chance[64 * TABLE_WON + bucket] > chance[64 * LOOKUP_WON + bucket])
        follows = (match > 0) & ~overruled
        going = going & (bucket > 0)
        drafts[:, step] = copy.where(follows, recalled) * going
        buckets[:, step] = (
            bucket + 64 * torch.where(overruled, TABLE_WON, conflict.long())
        ) * going
        match = (match + 1) * follows
        window = torch.cat([drafts[:, step, None], window[:, :-1]], 1)
    return drafts, buckets


def _window(tokens: Tensor, end: Tensor) -> Tensor:  # [slots, WINDOW] int64
    """The tokens before `end`, latest first, and -1 before the beginning."""
    places = end - 1 - torch.arange(WINDOW, device=tokens.device)
    return tokens.gather(1, places.clamp(0, tokens.shape[1] - 1)).long().where(places >= 0, -1)


def _locate(table: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:  # [slots, orders] each
    terms = ((window + 2) * WINDOW + torch.arange(WINDOW, device=window.device)) * MIXERS[0]
    terms = (terms ^ (terms >> 32)) * MIXERS[1]
    hashes = (terms ^ (terms >> 29)).cumsum(1)[:, [order - 1 for order in ORDERS]]
    return hashes & (len(table) - 1), (hashes >> 40) & FIELD


def _unpack(entries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return entries >> 32, (entries >> 8) & FIELD, (entries >> 4) & 15, entries & 15
