"""References for the n-gram drafter, which has two sources of drafts.

`lookup` is prompt lookup: it copies from an earlier match within the request's own tokens. The
n-gram table is a hash table, shared by all requests, from a context of a few tokens to the token
that follows it. `learn` updates the table, and `guess` combines both sources.

A table entry is one int64, so a racing update can be lost but never torn. From the high bits down
it holds a tag of the context (from bit 32), the token (24 bits), and its hits and misses (4 each).
"""

import torch
from torch import Tensor

RANKED_MATCH = 8  # The search treats all matches of at least this length as equally good.
LONGEST_MATCH = 32  # The reported match length is capped at this.

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)  # the context lengths that the table is keyed by
WINDOW = 16  # the longest context
MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)  # the hash's multipliers
FIELD = 0xFFFFFF  # the mask of a 24-bit tag or token

# A draft's bucket is three digits in base 8: which source won, the level of lookup's match length,
# and the level of the table's odds. Level 0 means that a source has no draft, as does bucket 0.
AGREED, LOOKUP_WON, TABLE_WON = 0, 1, 2
BUCKETS = 3 * 64
MATCH_LEVELS = (1, 2, 3, 4, 6, 10, 20)
ODDS_LEVELS = (1, 32, 64, 128, 256, 512, 1024)  # odds are hits / (misses + 3 / order), in 64ths


def lookup(
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32; 0 skips the slot
    count: int,
) -> tuple[Tensor, Tensor]:  # drafts [slots, count] and match lengths [slots], int32
    """Find the longest earlier match of each slot's last tokens, and copy what followed it.

    The latest of equally long matches wins. A copy that reaches the end of the known tokens wraps
    around, which continues a repeating pattern. Without a match, both results are 0.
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
    positions = source + torch.arange(count, device=tokens.device) % (known - source).clamp(min=1)
    drafts = tokens.gather(1, positions * (match > 0)) * (match > 0)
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
    """Count each new token under each of its contexts. If two updates race, either may win.

    An entry's token is replaced once it has more than twice as many misses as hits. A context that
    collides with an entry removes one of its hits, and takes the entry over when none are left.
    """
    for step in range(int(counts.max())):
        position = (length - counts + step).long()[:, None]
        token = tokens.gather(1, position.clamp(max=tokens.shape[1] - 1)).long()
        indices, tags = _locate(table, _window(tokens, position))
        tag, stored, hits, misses = _unpack(table[indices])
        ours, right = tag == tags, stored == token
        hits = hits + (ours & right).long() - (~ours).long()
        misses = misses + (ours & ~right)
        replaced = (hits <= 0) | (ours & ~right & (misses > 2 * hits))
        full = (hits > 15) | (misses > 15)
        hits, misses = (hits + full) >> full.long(), misses >> full.long()
        kept = tag << 32 | stored << 8 | hits << 4 | misses
        entries = (tags << 32 | token << 8 | 16 | ours).where(replaced, kept)
        new = (step < counts) & (token[:, 0] >= 0)
        table[indices[new]] = entries[new]


def guess(
    table: Tensor,  # [a power of two] int64
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32; 0 skips the slot
    copied: Tensor,  # [slots, count] int32: lookup's drafts
    match: Tensor,  # [slots] int32: lookup's match lengths
    chance: Tensor,  # [BUCKETS] float32: how often a draft of each bucket is right
) -> tuple[Tensor, Tensor]:  # drafts and their buckets, [slots, count] int32
    """Draft one token at a time, from lookup or from the table's context with the best odds.

    If the two disagree, the higher `chance` wins, and once lookup has lost it is not used again.
    When neither has a token, the remaining drafts and buckets are 0.
    """
    window = _window(tokens, length.long()[:, None])
    orders = window.new_tensor(ORDERS)
    match_levels, odds_levels = window.new_tensor(MATCH_LEVELS), window.new_tensor(ODDS_LEVELS)
    drafts, buckets = torch.zeros_like(copied), torch.zeros_like(copied)
    going = length > 0
    for depth, copy in enumerate(copied.T):
        indices, tags = _locate(table, window)
        tag, stored, hits, misses = _unpack(table[indices])
        odds = (tag == tags) * 64 * hits * orders // (misses * orders + 3)
        best = (odds * 32 + orders).argmax(1, keepdim=True)
        from_table = stored.gather(1, best)[:, 0]
        strength = (odds.gather(1, best) >= odds_levels).sum(1)
        bucket = 8 * (match[:, None] >= match_levels).sum(1) + strength
        conflict = (match > 0) & (strength > 0) & (from_table != copy)
        overruled = conflict & (chance[64 * TABLE_WON + bucket] > chance[64 * LOOKUP_WON + bucket])
        follows = (match > 0) & ~overruled
        going = going & (bucket > 0)
        drafts[:, depth] = copy.where(follows, from_table) * going
        buckets[:, depth] = (
            bucket + 64 * torch.where(overruled, TABLE_WON, conflict.long())
        ) * going
        match = (match + 1) * follows
        window = torch.cat([drafts[:, depth, None], window[:, :-1]], 1)
    return drafts, buckets


def _window(tokens: Tensor, end: Tensor) -> Tensor:  # [slots, WINDOW] int64
    """Return the tokens before `end`, latest first, padded with -1."""
    indices = end - 1 - torch.arange(WINDOW, device=tokens.device)
    return tokens.gather(1, indices.clamp(0, tokens.shape[1] - 1)).long().where(indices >= 0, -1)


def _locate(table: Tensor, window: Tensor) -> tuple[Tensor, Tensor]:  # [slots, orders] each
    """Hash the context of each length. Return its index in the table, and its tag."""
    terms = ((window + 2) * WINDOW + torch.arange(WINDOW, device=window.device)) * MIXERS[0]
    terms = (terms ^ (terms >> 32)) * MIXERS[1]
    hashes = (terms ^ (terms >> 29)).cumsum(1)[:, [order - 1 for order in ORDERS]]
    return hashes & (len(table) - 1), (hashes >> 40) & FIELD


def _unpack(entries: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return entries >> 32, (entries >> 8) & FIELD, (entries >> 4) & 15, entries & 15
