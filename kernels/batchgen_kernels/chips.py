"""What the kernels need to know about each chip, from its data sheet."""

from functools import cache
from typing import NamedTuple

import torch
import triton


class Chip(NamedTuple):
    name: str
    compute_units: int
    shared_memory: int  # the most bytes that one program can use
    fp8: torch.dtype = torch.uint8  # its native FP8 format, or uint8 if it has none

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def has_deep_pipelines(self) -> bool:
        """Whether its shared memory holds three pipeline stages of a large tile."""
        return self.shared_memory >= 192 * 1024

    def register_limit(self, registers: int = 255) -> dict[str, int]:
        """A launch option. Without it, NVIDIA's assembler spills a few to raise occupancy."""
        return {"maxnreg": registers} if self.name.startswith("sm_") else {}


FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
CHIPS = {
    chip.name: chip
    for chip in (
        Chip("gfx90a", 110, 64 * 1024),
        Chip("gfx942", 304, 64 * 1024, fp8=FNUZ),
        Chip("gfx950", 256, 160 * 1024, fp8=FN),
        Chip("sm_90", 132, 227 * 1024, fp8=FN),
    )
}
OTHER_CHIP = Chip("other", 64, 64 * 1024)


def chip_for(device: torch.device) -> Chip:
    return OTHER_CHIP if device.type == "cpu" else CHIPS.get(chip_name(), OTHER_CHIP)


@cache
def chip_name() -> str:
    """The GPU's architecture, such as "gfx942". It is cached because a process uses one GPU."""
    target = triton.runtime.driver.active.get_current_target()
    return f"sm_{target.arch}" if target.backend == "cuda" else str(target.arch)
