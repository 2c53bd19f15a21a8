"""The candidate configs of the Triton matmul for tuning, by chip and by the number of rows."""

import math
from typing import TYPE_CHECKING, NamedTuple

from batchgen_kernels.matmul import MatmulShape

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip


class Tile(NamedTuple):
    """What one program computes, and how it is launched."""

    rows: int
    outputs: int
    input_bytes: int  # the bytes of an input row in each iteration of the K loop
    warps: int
    stages: int = 2


class RowRange(NamedTuple):
    """The batch sizes that share a tuned config. For experts, rows are the mean per expert."""

    name: str
    max_rows: float
    typical_rows: int
    tiles: tuple[Tile, ...]  # for waves of 64 lanes, the likely best first


# With few rows, reading the weights is the bottleneck, and many narrow programs keep memory busy.
# With many rows, a larger tile loads and dequantises each weight fewer times. From 32 rows on, a
# wave computes at least 32 x 32 outputs, so in a smaller tile the waves would repeat work.
FEW = (Tile(16, 64, 256, 4), Tile(32, 128, 128, 4), Tile(16, 32, 256, 2))
SOME = (Tile(64, 128, 128, 4), Tile(32, 128, 128, 4), Tile(128, 128, 128, 8))
MANY = (Tile(128, 128, 128, 4), Tile(256, 128, 128, 8), Tile(128, 128, 128, 8))
# Block scales need a second accumulator for the unscaled block, which doubles its registers.
MANY_WITH_BLOCK_SCALES = (Tile(128, 128, 128, 8), Tile(64, 128, 128, 4), Tile(128, 64, 128, 4))
ROW_RANGES = (
    RowRange("up to 16 rows", 16, 8, FEW),
    RowRange("17 to 256 rows", 256, 64, SOME),
    RowRange("over 256 rows", math.inf, 1024, MANY),
)


def row_range_for(shape: MatmulShape, rows: int) -> RowRange:
    """For experts, `rows` is the total over all of them."""
    return next(r for r in ROW_RANGES if rows <= r.max_rows * max(shape.experts, 1))


def tuning_tokens(shape: MatmulShape, max_tokens: int) -> list[int]:
    """Return a typical token count for each row range that a step of `max_tokens` can reach."""
    tokens: dict[str, int] = {}
    for row_range in ROW_RANGES:
        rows = row_range.typical_rows * max(shape.experts, 1)
        count = min(rows // shape.choices, max_tokens)
        tokens.setdefault(row_range_for(shape, count * shape.choices).name, count)
    return list(tokens.values())


def tiles_for(chip: "Chip", shape: MatmulShape, row_range: RowRange) -> list[Tile]:
    tiles = row_range.tiles
    if tiles is MANY and shape.has_block_scales:
        tiles = MANY_WITH_BLOCK_SCALES
    if chip.is_amd:
        # Without prefetching, a program needs fewer registers, so more fit on a compute unit.
        return [*tiles, tiles[0]._replace(stages=1)]
    # An NVIDIA warp has half the lanes of an AMD wave, so a large tile needs twice as many.
    stages = 3 if chip.has_deep_pipelines else 1
    fitted = [
        tile._replace(warps=8 if tile.rows > 64 else tile.warps, stages=stages)
        for tile in tiles
        if tile.rows <= 128
    ]
    first = fitted[0]
    others = (first._replace(outputs=first.outputs // 2), first._replace(input_bytes=64))
    return list(dict.fromkeys([*fitted, *others]))[:4]
