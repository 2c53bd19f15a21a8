"""The gated delta rule for a tile of consecutive tokens, as matrix products.

With G the running sum of log decays, the updates U of a tile solve a triangular system:

    (I + diag(b) A) U = diag(b) (V - exp(G) K S),   A[i, j] = exp(G[i] - G[j]) k[i] . k[j], j < i

and the outputs are exp(G) Q S + P U, where P is like A for the queries, with its diagonal.
"""

import triton
import triton.language as tl


@triton.jit
def dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def load_block(
    pointers: tl.tensor,  # [rows, columns]
    rows: tl.tensor,
    columns: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load part of a [HEIGHT, WIDTH] matrix, with zeros outside it. It masks only if it must."""
    if not (rows.shape[0] - 1) & HEIGHT and not (columns.shape[0] - 1) & WIDTH:
        return tl.load(pointers)
    else:
        return tl.load(pointers, (rows < HEIGHT)[:, None] & (columns < WIDTH)[None, :], other=0.0)


@triton.jit
def load_rows(
    matrix: tl.tensor,
    starts: tl.tensor,  # [rows]: the offset of each row
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    pointers = matrix + starts[:, None] + columns[None, :]
    return load_block(pointers, tl.arange(0, starts.shape[0]), columns, starts.shape[0], WIDTH)


@triton.jit
def load_gates(
    gates: tl.tensor,
    rates: tl.tensor,
    tokens: tl.tensor,
    head: tl.tensor,
    VALUE_HEADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the tokens' write strengths, and their log decays."""
    row = gates + tokens * (2 * VALUE_HEADS) + head
    x = tl.load(row + VALUE_HEADS).to(tl.float32) + tl.load(rates + VALUE_HEADS + head)
    small = tl.exp(-tl.abs(x))
    # log(1 + small) would round a slow decay away.
    log1p = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    softplus = tl.where(x < 0, 0.0, x) + log1p
    return tl.sigmoid(tl.load(row).to(tl.float32)), tl.load(rates + head) * softplus


@triton.jit
def invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, which is strictly lower triangular, in float32.

    It joins the inverses of diagonal blocks of 2, 4, 8 and so on. A power series would take as many
    products, and cancels badly when keys repeat.
    """
    SIZE: tl.constexpr = lower.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    # Its highest bit is the size of the two blocks that an entry links.
    distance = rows ^ columns
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    for level in tl.static_range(1, 8):
        if SIZE >> level > 1:
            link = tl.where(distance >> level == 1, lower, 0.0)
            linked = tl.dot(inverse, link, input_precision=PRECISION)
            inverse -= tl.dot(linked, inverse, input_precision=PRECISION)
    return inverse
