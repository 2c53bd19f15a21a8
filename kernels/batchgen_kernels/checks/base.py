"""What the checks share: the kernels under test, and seeded inputs for them."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from batchgen_kernels import Kernels

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@dataclass
class RandomInputs:
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    fp8_cache: bool = False
    page_spacing: int = 1  # 2 leaves a page's gap after each, as where two layers share pages
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    def _allocate(self, kernels: Kernels, pages: int, *sizes: int) -> tuple[Tensor, Tensor]:
        dtype = torch.uint8 if self.fp8_cache else self.dtype
        keys, values = kernels.allocate_kv(pages * self.page_spacing, *sizes, dtype, self.device)
        return keys[:: self.page_spacing], values[:: self.page_spacing]

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device, self.dtype)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)


def starts_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
