"""The candidate tile sizes of paged attention for each chip, the likely best first."""

from typing import NamedTuple

import triton

from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.chips import Chip

# The number of rows of the smallest matrix (MFMA) instruction.
MIN_ROWS = 16


class Tiling(NamedTuple):
    """One launch config. The rows of a tile are the (query, query head) pairs of one KV head."""

    rows: int
    keys: int  # per iteration of the loop over the context
    warps: int
    stages: int
    # AMD only: the occupancy to compile for, in waves per SIMD, and the MFMA instruction's rows.
    waves: int = 2
    mfma: int = 16

    def options(self, chip: Chip) -> dict[str, int]:
        options = {"num_warps": self.warps, "num_stages": self.stages}
        amd = {"waves_per_eu": self.waves, "matrix_instr_nonkdim": self.mfma}
        return options | amd if chip.is_amd else options


def decode_tilings(chip: Chip, group: int, width: int, itemsize: int) -> list[Tiling]:
    """`width` is head_dim rounded up to a power of two, and `itemsize` is that of the queries."""
    # Make room for a token and four drafts, as long as that takes no more than 32 rows.
    rows = max(min(triton.next_power_of_2(5 * group), 32), triton.next_power_of_2(group), 16)
    keys = _keys(8192, width, itemsize)
    if not chip.is_amd:
        stages = 3 if chip.has_deep_pipelines else 1
        tiling = Tiling(rows, _keys(16384, width, itemsize), warps=4, stages=stages)
        if width > 256:
            tiling = tiling._replace(rows=max(rows // 2, triton.next_power_of_2(group)), warps=8)
        return _distinct(tiling, tiling._replace(keys=keys), tiling._replace(keys=keys, warps=2))
    # Extra waves would repeat the same scores, so they are added only when there are many rows.
    tiling = Tiling(rows, keys, warps=_warps(rows, width), stages=1, waves=_waves(width))
    return _distinct(
        tiling,
        # The alternatives hide memory latency in other ways: by prefetching, by more bytes in
        # flight for each wave, or by more waves.
        tiling._replace(stages=2, waves=1),
        tiling._replace(keys=2 * keys, waves=1),
        tiling._replace(keys=2 * keys, warps=2 * tiling.warps),
    )


def prefill_tilings(
    chip: Chip, group: int, width: int, itemsize: int, fp8: bool = False
) -> list[Tiling]:
    rows = max(min(2**15 // (width * itemsize), 128), triton.next_power_of_2(group), 32)
    keys, more_keys = _keys(8192, width, itemsize), _keys(16384, width, itemsize)
    if not chip.is_amd:
        # A warp is half an AMD wave, so use 8 for AMD's 4, unless shared memory is small.
        warps, stages = (8, 3) if chip.has_deep_pipelines else (4, 1)
        if fp8 and width > 256:
            rows = max(rows // 2, triton.next_power_of_2(group))
        tiling = Tiling(rows, more_keys, warps, stages)
        return _distinct(tiling, tiling._replace(keys=keys), tiling._replace(stages=2))
    tiling = Tiling(rows, keys, warps=4, stages=1, waves=_waves(width))
    return _distinct(
        tiling,
        tiling._replace(keys=max(keys, 32), mfma=32),
        tiling._replace(warps=8, keys=more_keys, stages=2),
    )


class Sharing(NamedTuple):
    """How a shared prefix is read."""

    members: int  # the fewest slots that make a group; 0 has each read its own prefix
    tiling: Tiling


def sharing_configs(prefill: Tiling, group: int) -> list[Sharing]:
    """`prefill` is the default for prompts. A group's queries seldom fill a tile that large."""
    rows = min(max(prefill.rows // 2, triton.next_power_of_2(group), 32), prefill.rows)
    half = prefill._replace(rows=rows)
    configs = [*(Sharing(members, half) for members in (4, 0, 2, 8)), Sharing(4, prefill)]
    return list(dict.fromkeys(configs))


def _keys(block_bytes: int, width: int, itemsize: int) -> int:
    return max(min(block_bytes // (width * itemsize), 64), PAGE_SIZE)


def _warps(rows: int, width: int) -> int:
    """Enough waves that the accumulator takes at most 64 registers in each lane."""
    return max(rows * width // 4096, 1)


def _waves(width: int) -> int:
    """Heads of 512 can take more than half of a SIMD's registers."""
    return 1 if width > 256 else 2


def _distinct(*tilings: Tiling) -> list[Tiling]:
    return list(dict.fromkeys(tilings))
