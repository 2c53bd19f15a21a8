"""Checks of the sampler and the logits processors."""

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import TWINS
from batchgen_kernels.checks.base import RandomInputs
from batchgen_kernels.shaping import WORD_BITS, Penalties
from batchgen_kernels.verification import SamplingTable


class SamplingChecks(RandomInputs):
    def sampling(self, rows: int, vocab: int) -> None:
        """Check greedy rows and every mix of cuts. One row in 200 may flip on rounding."""
        logits = (3 * self._normal(rows, vocab + 16))[:, :vocab]
        logits[0, vocab // 2] = torch.nan
        logits[1::5, 3:] = -torch.inf
        slots = torch.arange(rows, device=self.device).flip(0)

        def cycle(values: list[float], period: int) -> Tensor:
            return torch.tensor(values, device=self.device)[slots // period % len(values)]

        table = SamplingTable(
            key=self._integers(-(2**63), 2**63 - 1, rows),
            temperature=cycle([0.0, 0.7, 1.0, 1.6], 1),
            top_k=cycle([0, 20, vocab + 1], 1).int(),
            top_p=cycle([1.0, 0.9], 4),
            min_p=cycle([0.0, 0.05], 8),
        )
        inputs = (logits, slots, self._integers(0, 5000, rows), table)
        wrong = int((self.kernels.sample(*inputs) != TWINS.sample(*inputs)).sum())
        if wrong > rows // 200:
            raise AssertionError(f"sampling differs from its twin in {wrong} of {rows} rows")

    def shaping(self, rows: int, vocab: int, width: int) -> None:
        """Check each penalty alone and all at once, on tokens that repeat, and then a mask."""
        logits = (3 * self._normal(rows, vocab + 16))[:, :vocab]
        tokens = (vocab - 1 - self._integers(0, min(vocab, width // 2), 3, width)).int()
        starts, ends = self._integers(0, width + 1, 2, rows).sort(0).values
        inputs = (logits, tokens, self._integers(0, 3, rows), starts, ends)
        for numbers in ((1.3, 0, 0), (1, 0.5, 0), (1, 0, -0.3), (0.8, 1.5, 0.1)):
            assert_close(*(k.penalize(*inputs, Penalties(*numbers)) for k in (self.kernels, TWINS)))

        allowed = self._integers(-(2**31), 2**31, rows + 1, vocab // WORD_BITS + 2).int()
        allowed[:, 1::3], allowed[:, 2::3] = -1, 0
        expected = logits.clone()
        TWINS.restrict(expected, allowed)
        self.kernels.restrict(logits, allowed)
        assert_close(logits, expected, rtol=0, atol=0)
