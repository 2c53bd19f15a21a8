"""The GPUs that a job can be planned for, from their data sheets."""

from typing import NamedTuple

GIB = 2**30


class Gpu(NamedTuple):
    """One device as torch sees it, which on an MI250X is one of its two dies."""

    name: str
    memory: int
    bandwidth: float  # bytes a second
    flops: float  # in bfloat16
    has_fp8: bool
    link: float  # bytes a second to the other GPUs, in one direction
    mesh: bool = False  # whether it has such a link to each of them


GPUS = {
    gpu.name.lower(): gpu
    for gpu in (
        Gpu("MI250X", 64 * GIB, 1.6e12, 191e12, False, 100e9),
        Gpu("MI210", 64 * GIB, 1.6e12, 181e12, False, 50e9),
        Gpu("MI300X", 192 * GIB, 5.3e12, 1307e12, True, 64e9, mesh=True),
        Gpu("MI325X", 256 * GIB, 6e12, 1307e12, True, 64e9, mesh=True),
        Gpu("MI355X", 288 * GIB, 8e12, 2500e12, True, 77e9, mesh=True),
        Gpu("H100", 79 * GIB, 3.35e12, 989e12, True, 450e9),
        Gpu("H200", 139 * GIB, 4.8e12, 989e12, True, 450e9),
    )
}
