"""Checks of the sampler and the logits processors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close

from batchgen_kernels import REFERENCE
from batchgen_kernels.checks.base import RandomInputs
from batchgen_kernels.logits_processors import WORD_BITS, Penalties
from batchgen_kernels.sampling import SamplingTable

ROW_ALIGNMENT = 16
FLIP_RATE = 200  # One row in this many may sample a different token because of rounding.


class Case(NamedTuple):
    shape: Callable[[Tensor], Tensor]  # makes logits from standard normal noise, [rows, vocab]
    temperature: float
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def _columns(x: Tensor) -> Tensor:
    return torch.arange(x.shape[1], device=x.device)


def _peaked(x: Tensor) -> Tensor:
    """Like a real model's logits, with a few tokens far above the rest."""
    return 2 * x + 14 * (x >= x.topk(min(8, x.shape[1])).values[:, -1:])


def _tied(x: Tensor) -> Tensor:
    """Most blocks share the highest logit."""
    return x.round().clamp(max=2)


def _crowded(x: Tensor) -> Tensor:
    """The best tokens are all at the end, so the block maxima bound the threshold badly."""
    return x + 20 * (_columns(x) >= x.shape[1] - 12)


def _mostly_banned(x: Tensor) -> Tensor:
    """Like logits after a grammar's mask, with fewer tokens left than top-k asks for."""
    return x.where(_columns(x) % (x.shape[1] // 5 + 1) == 0, -torch.inf)


def _with_one(value: float) -> Callable[[Tensor], Tensor]:
    return lambda x: x.where(_columns(x) != x.shape[1] // 2, value)


def _cases(vocab: int) -> list[Case]:
    """The first twelve cases together take every branch of the Triton sampler."""
    return [
        Case(_peaked, 0.6, top_k=20, top_p=0.95),
        Case(_tied, 0.0),
        Case(lambda x: 3 * x, 1.0),
        Case(lambda x: x / 64, 1.0, top_p=0.5),
        Case(_tied, 1.6, top_k=3, top_p=0.7),
        Case(_mostly_banned, 0.7, top_k=20, top_p=0.8),
        Case(_with_one(torch.nan), 1.0, top_k=1),
        Case(lambda x: x - 40, 4.0, top_k=vocab // 16 + 1, min_p=0.3),
        Case(lambda x: 2 * x, 1.6, min_p=0.4),
        Case(_crowded, 1.6, top_k=2),
        Case(_peaked, 1.0, top_k=vocab + 1, top_p=0.6, min_p=0.05),
        Case(lambda x: x - torch.inf, 0.6, top_p=0.9),
        Case(torch.zeros_like, 0.7, top_k=5),
        Case(_with_one(torch.inf), 0.7),
    ]


class SamplingChecks(RandomInputs):
    def sampling(self, rows: int, vocab: int, stride: int | None = None) -> None:
        """Check greedy, top-k, top-p and min-p on peaked, flat, tied, masked and NaN logits.

        Without a `stride`, rows are aligned for vector loads, as those of nearly all models are.
        """
        self._compare_samples(self._logits(rows, vocab, stride))

    def draft_sampling(self, rows: int, vocab: int, draft_vocab: int | None = None) -> None:
        """With `draft_vocab`, the drafter has that many of the tokens, mostly the first ones."""
        ids = None
        if draft_vocab is not None:
            order = torch.rand(vocab, generator=self.generator) * (torch.arange(vocab) + vocab / 50)
            ids = order.argsort()[:draft_vocab].sort().values.to(self.device, torch.int32)
        logits = self._logits(rows, draft_vocab or vocab)
        inputs = (logits, *self._settings(*logits.shape), ids)
        tokens, probabilities = self.kernels.sample_draft(*inputs)
        wanted_tokens, wanted = REFERENCE.sample_draft(*inputs)
        same = _compare_tokens("draft sampling", tokens, wanted_tokens)
        assert_close(probabilities[same], wanted[same], rtol=1e-3, atol=1e-30)

    def logprobs(self, rows: int, vocab: int, stride: int | None = None) -> None:
        logits = self._logits(rows, vocab, stride)
        tokens = self._integers(0, vocab, rows).int()
        tokens[::3], tokens[1::5] = vocab - 1, -1
        found, wanted = (k.logprobs(logits, tokens) for k in (self.kernels, REFERENCE))
        assert_close(found, wanted, rtol=1e-5, atol=2e-4, equal_nan=True)

    def logits_processors(self, rows: int, vocab: int, width: int) -> None:
        """Check each penalty alone and all at once, on tokens that repeat, and then a mask."""
        logits = (3 * self._normal(rows, vocab + 16))[:, :vocab]
        tokens = (vocab - 1 - self._integers(0, min(vocab, width // 2), 3, width)).int()
        starts, ends = self._integers(0, width + 1, 2, rows).sort(0).values
        inputs = (logits, tokens, self._integers(0, 3, rows), starts, ends)
        for numbers in ((1.3, 0, 0), (1, 0.5, 0), (1, 0, -0.3), (0.8, 1.5, 0.1)):
            assert_close(
                *(k.penalize(*inputs, Penalties(*numbers)) for k in (self.kernels, REFERENCE))
            )
        # Penalties return float32 logits, for which the sampler is compiled separately.
        self._compare_samples(self.kernels.penalize(*inputs, Penalties(1.3, 0, 0)))

        allowed = self._integers(-(2**31), 2**31, rows + 1, vocab // WORD_BITS + 2).int()
        allowed[:, 1::3], allowed[:, 2::3] = -1, 0
        expected = logits.clone()
        REFERENCE.restrict(expected, allowed)
        self.kernels.restrict(logits, allowed)
        assert_close(logits, expected, rtol=0, atol=0)

    def _logits(self, rows: int, vocab: int, stride: int | None = None) -> Tensor:
        """Row i has case i's distribution. Each repeat of the cases shifts that pairing by one."""
        padded = self._normal(rows, stride or vocab + -vocab % ROW_ALIGNMENT)
        padded[:, vocab:] = torch.nan
        logits, cases = padded[:, :vocab], _cases(vocab)
        shapes = [(row + row // len(cases)) % len(cases) for row in range(rows)]
        for shape in set(shapes):
            some = [row for row in range(rows) if shapes[row] == shape]
            logits[some] = cases[shape].shape(logits[some])
        return logits

    def _settings(self, rows: int, vocab: int) -> tuple[Tensor, Tensor, SamplingTable]:
        """Return slots (in reverse order), positions and a table. Row i has case i's settings."""
        slots, cases = torch.arange(rows, device=self.device).flip(0), _cases(vocab)
        numbers = [cases[row % len(cases)][1:] for row in reversed(range(rows))]
        temperature, top_k, top_p, min_p = torch.tensor(numbers, device=self.device).T.contiguous()
        key = self._integers(-(2**63), 2**63 - 1, rows)
        # Copies are aligned as the engine's tensors are, so Triton picks the same compiled kernel.
        table = SamplingTable(key, temperature.clone(), top_k.int(), top_p.clone(), min_p.clone())
        return slots, self._integers(0, 5000, rows), table

    def _compare_samples(self, logits: Tensor) -> None:
        inputs = (logits, *self._settings(*logits.shape))
        _compare_tokens("sampling", self.kernels.sample(*inputs), REFERENCE.sample(*inputs))


def _compare_tokens(name: str, found: Tensor, wanted: Tensor) -> Tensor:  # [rows] bool: the same
    same, rows = found == wanted, len(wanted)
    if (wrong := int((~same).sum())) > rows // FLIP_RATE:
        raise AssertionError(f"{name} differs from its reference in {wrong} of {rows} rows")
    return same
