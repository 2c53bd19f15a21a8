"""The configs that the Triton matmul offers for tuning, by chip and by the number of rows."""

import math
from typing import TYPE_CHECKING, NamedTuple

from batchgen_kernels.matmul import MatmulShape

if TYPE_CHECKING:
    from batchgen_kernels.chips import Chip


class Tile(NamedTuple):
    """What one program computes, and how it is launched."""

    rows: int
    outputs: int
    input_bytes: int  # of one row, in each round of the loop
    warps: int
    stages: int = 2


class Bucket(NamedTuple):
    """Batches that share a config. For experts, rows are the mean for each expert."""

    name: str
    most_rows: float
    typical_rows: int
    tiles: tuple[Tile, ...]  # for waves of 64 lanes, the likely best first


# With few rows, reading the weights takes the time, and many narrow programs keep memory busy.
# With many, a larger tile loads and widens each weight fewer times. From 32 rows on, a wave
# computes at least 32 x 32 outputs, so in a smaller tile waves would repeat each other's work.
FEW = (Tile(16, 64, 256, 4), Tile(32, 128, 128, 4), Tile(16, 32, 256, 2))
SOME = (Tile(64, 128, 128, 4), Tile(32, 128, 128, 4), Tile(128, 128, 128, 8))
MANY = (Tile(128, 128, 128, 4), Tile(256, 128, 128, 8), Tile(128, 128, 128, 8))
# Each block's product is held beside the sums, in as many registers again.
MANY_WITH_BLOCK_SCALES = (Tile(128, 128, 128, 8), Tile(64, 128, 128, 4), Tile(128, 64, 128, 4))
BUCKETS = (
    Bucket("up to 16 rows", 16, 8, FEW),
    Bucket("17 to 256 rows", 256, 64, SOME),
    Bucket("over 256 rows", math.inf, 1024, MANY),
)


def bucket_for(shape: MatmulShape, rows: int) -> Bucket:
    """`rows` counts every expert's."""
    return next(bucket for bucket in BUCKETS if rows <= bucket.most_rows * max(shape.experts, 1))


def tuning_tokens(shape: MatmulShape, most_tokens: int) -> list[int]:
    """A typical number of tokens for each bucket that steps of up to `most_tokens` reach."""
    tokens: dict[str, int] = {}
    for bucket in BUCKETS:
        rows = bucket.typical_rows * max(shape.experts, 1)
        count = min(rows // shape.choices, most_tokens)
        tokens.setdefault(bucket_for(shape, count * shape.choices).name, count)
    return list(tokens.values())


def tiles_for(chip: "Chip", shape: MatmulShape, bucket: Bucket) -> list[Tile]:
    tiles = bucket.tiles
    if tiles is MANY and shape.has_block_scales:
        tiles = MANY_WITH_BLOCK_SCALES
    if chip.is_amd:
        # Without prefetching, a program needs fewer registers, so more of them share a unit.
        return [*tiles, tiles[0]._replace(stages=1)]
    # A warp has half the lanes of a wave, so a large tile needs twice as many.
    stages = 3 if chip.has_deep_pipelines else 1
    fitted = [
        tile._replace(warps=8 if tile.rows > 64 else tile.warps, stages=stages)
        for tile in tiles
        if tile.rows <= 128
    ]
    first = fitted[0]
    others = (first._replace(outputs=first.outputs // 2), first._replace(input_bytes=64))
    return list(dict.fromkeys([*fitted, *others]))[:4]
