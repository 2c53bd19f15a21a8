"""The sampler's noise. A resumed job must draw the same tokens, so no bit of it may change."""

import torch
from torch import Tensor

BLOCK_LEVEL, TOKEN_LEVEL = 0, 1
WORD = 0xFFFFFFFF


def philox(key: Tensor, counter: tuple[Tensor, Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
    """Philox4x32-10 (Salmon et al., 2011), elementwise, with 32-bit words in int64 tensors."""
    low, high = key & WORD, (key >> 32) & WORD
    a, b, c, d = counter
    for _ in range(10):
        # A multiplication may overflow into the sign bit, but all its 64 bits are still right.
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b = ((right >> 32) & WORD) ^ b ^ low, right & WORD
        c, d = ((left >> 32) & WORD) ^ d ^ high, left & WORD
        low, high = (low + 0x9E3779B9) & WORD, (high + 0xBB67AE85) & WORD
    return a, b, c, d


def gumbel(
    key: Tensor,  # [rows, 1] int64
    position: Tensor,  # [rows, 1]: the token's position in the completion
    level: int,
    index: Tensor,  # [rows or 1, choices]: block numbers or token ids
) -> Tensor:  # [rows, choices] float32
    """Standard Gumbel noise, from the first word of Philox at (position, level, index, 0)."""
    zero = torch.zeros_like(key)
    bits = philox(key, (position.long(), zero + level, index.long(), zero))[0]
    # Large noise comes from small u, where float32 is precise, so rare tokens get their true rate.
    u = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-u))
