"""The twins of the n-gram table: a hash table from a few tokens to the token that follows them.

An entry is one int64, so a racing update can be lost but never torn. From the top it holds a tag
of the context, the token, and four bits each for the token's hits and misses.
"""

import torch
from torch import Tensor

ORDERS = (1, 2, 3, 4, 6, 8, 12, 16)  # the context lengths
WINDOW = 16
MIXERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D)
FIELD = 0xFFFFFF

# A draft's kind is (outcome, level of the lookup's match, level of the table's odds), in base 8.
# Level 0 means that this source has nothing, so kind 0 is no draft.
AGREED, LOOKUP_WON, TABLE_WON = 0, 1, 2
KINDS = 3 * 64
MATCH_LEVELS = (1, 2, 3, 4, 6, 10, 20)
ODDS_LEVELS = (1, 32, 64, 128, 256, 512, 1024)  # in 64ths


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
        cells, tags = _locate(table, _window(tokens, place))
        tag, held, hits, misses = _unpack(table[cells])
        ours, right = tag == tags, held == token
        hits = hits + (ours & right).long() - (~ours).long()
        misses = misses + (ours & ~right)
        replaced = (hits <= 0) | (ours & ~right & (misses > 2 * hits))
        full = (hits > 15) | (misses > 15)
        hits, misses = (hits + full) >> full.long(), misses >> full.long()
        kept = tag << 32 | held << 8 | hits << 4 | misses
        entries = (tags << 32 | token << 8 | 16 | ours).where(replaced, kept)
        new = (step < counts) & (token[:, 0] >= 0)
        table[cells[new]] = entries[new]


def guess(
    table: Tensor,  # [a power of two] int64
    tokens: Tensor,  # [slots, width] int32
    length: Tensor,  # [slots] int32; 0 skips the slot
    copied: Tensor,  # [slots, count] int32: lookup's drafts
    match: Tensor,  # [slots] int32: lookup's match
    chance: Tensor,  # [KINDS] float32: how often a draft of each kind is right
) -> tuple[Tensor, Tensor]:  # drafts and their kinds, [slots, count] int32
    """Draft token by token, from lookup or from the table's best context, whichever is likelier.

    Lookup is out once the table has overruled it. With nothing from either, the rest are zeros.
    """
    window = _window(tokens, length.long()[:, None])
    orders = window.new_tensor(ORDERS)
    match_levels, odds_levels = window.new_tensor(MATCH_LEVELS), window.new_tensor(ODDS_LEVELS)
    drafts, kinds = torch.zeros_like(copied), torch.zeros_like(copied)
    going = length > 0
    for step, copy in enumerate(copied.T):
        cells, tags = _locate(table, window)
        tag, held, hits, misses = _unpack(table[cells])
        odds = (tag == tags) * 64 * hits * orders // (misses * orders + 3)
        best = (odds * 32 + orders).argmax(1, keepdim=True)
        recalled = held.gather(1, best)[:, 0]
        strength = (odds.gather(1, best) >= odds_levels).sum(1)
        kind = 8 * (match[:, None] >= match_levels).sum(1) + strength
        conflict = (match > 0) & (strength > 0) & (recalled != copy)
        overruled = conflict & (chance[64 * TABLE_WON + kind] > chance[64 * LOOKUP_WON + kind])
        follows = (match > 0) & ~overruled
        going = going & (kind > 0)
        drafts[:, step] = copy.where(follows, recalled) * going
        kinds[:, step] = (kind + 64 * torch.where(overruled, TABLE_WON, conflict.long())) * going
        match = (match + 1) * follows
        window = torch.cat([drafts[:, step, None], window[:, :-1]], 1)
    return drafts, kinds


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
