"""Checks of Gated DeltaNet's kernels."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import REFERENCE, Kernels
from batchgen_kernels.checks.base import TOLERANCE, RandomInputs, starts_of
from batchgen_kernels.delta_rule import LOG, DeltaShape, DeltaState, new_state

# Steps of each slot's (fed tokens, how many of them are kept). There are prompts that begin and end
# within a tile, drafts that are rejected, logs that overflow, and a prompt chunk after a short one.
STEPS = (
    ((70, 70), (3, 3), (0, 0), (17, 17), (1, 1)),
    ((5, 2), (37, 37), (0, 0), (16, 11), (1, 1)),
    ((15, 15), (1, 1), (2, 2), (6, 1), (9, 4)),
    ((1, 1), (4, 4), (0, 0), (3, 3), (1, 1)),
)


class DeltaChecks(RandomInputs):
    def delta_rule(
        self, shape: DeltaShape, steps: Sequence[Sequence[tuple[int, int]]] = STEPS
    ) -> None:
        """Run some steps of a layer, on states that begin as garbage, and compare the outputs."""
        channels, heads, slots = sum(shape.sections), shape.value_heads, len(steps[0])
        weight = self._normal(shape.taps, channels) / 2
        # The heads' memories last from one token to hundreds.
        rates = torch.stack([-torch.logspace(-2.5, 0.5, heads), torch.linspace(-1, 1, heads)])
        states = [self._garbage(slots, shape) for _ in range(2)]
        first = torch.zeros(slots, dtype=torch.int32, device=self.device)
        for step in steps:
            fed, kept = torch.tensor(step, dtype=torch.int32, device=self.device).T
            tokens, layout = int(fed.sum()) + 3, (starts_of(fed), first + fed)
            # What all tokens have in common makes their keys alike, so that they interact.
            x = (self._normal(tokens, 2 * channels) + self._normal(2 * channels))[:, :channels]
            inputs = (x, weight, self._normal(tokens, 2 * heads), rates.to(self.device))
            (mixed, output), (expected_mixed, expected) = (
                _layer(kernels, *inputs, state, *layout)
                for kernels, state in zip((self.kernels, REFERENCE), states, strict=True)
            )
            tolerance = TOLERANCE[self.dtype]
            assert_close(mixed, expected_mixed, rtol=tolerance, atol=tolerance / 10)
            spread = 2 * float(expected.float().std())
            assert_close(output, expected, rtol=2 * tolerance, atol=2 * tolerance * spread)
            first += kept

    def delta_launcher(self, shape: DeltaShape, fed: Sequence[int]) -> Callable[[], Tensor]:
        """Return a function for timing the rule, where slots feed these tokens after half a log."""
        counts = torch.tensor(fed, dtype=torch.int32, device=self.device)
        state, tokens = new_state(len(fed), shape, self.dtype, self.device), sum(fed)
        # Use random values: zeros draw less power, so the GPU would run at a higher clock.
        state.checkpoint.normal_()
        qkv = self._normal(tokens, sum(shape.sections)) * shape.key_dim**-0.5
        gates, rates = (self._normal(rows, 2 * shape.value_heads) for rows in (tokens, 1))
        rates, layout = -rates.view(2, -1).float().abs(), (starts_of(counts), counts + LOG // 2)
        return lambda: self.kernels.delta_rule(qkv, gates, rates, state, *layout)

    def _garbage(self, slots: int, shape: DeltaShape) -> DeltaState:
        """With gaps between the slots, as in an engine."""
        tensors = []
        for tensor in new_state(1, shape, self.dtype, self.device):
            size = tensor.numel()
            wide = tensor.new_empty((slots, -(-size // 16) * 16 + 16))
            wide.fill_(torch.nan if wide.is_floating_point() else 77)
            tensors.append(wide[:, :size].unflatten(1, tensor.shape[1:]))
        return DeltaState(*tensors)


def _layer(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    gates: Tensor,
    rates: Tensor,
    state: DeltaState,
    *layout: Tensor,
) -> tuple[Tensor, Tensor]:
    kernels.fold_log(state, *layout)
    mixed = kernels.causal_conv(x, weight, state, *layout)
    return mixed, kernels.delta_rule(mixed, gates, rates, state, *layout)
