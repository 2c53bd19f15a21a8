"""Checks of the integer kernels: acceptance, drafting and the rest of a step."""

import torch
from torch.testing import assert_close

from batchgen_kernels import TWINS
from batchgen_kernels.acceptance import Sequences
from batchgen_kernels.checks.base import RandomInputs, starts_of
from batchgen_kernels.ngrams import KINDS


class StepChecks(RandomInputs):
    def acceptance(self, slots: int, most: int) -> None:
        """Check with mostly right drafts, frequent end tokens and near limits."""
        rows = self._integers(0, most + 1, slots)
        length = self._integers(1, 20, slots).int()
        limit = length + self._integers(1, most + 3, slots).int()
        tokens = self._integers(0, 12, slots, 24 + most).int()
        steps = torch.arange(most, device=self.device)
        drafts = tokens.gather(1, length[:, None] + steps)
        sampled = (drafts + (self._integers(0, 6, slots, most) == 0))[steps < rows[:, None]]
        sampled = torch.cat([sampled, sampled.new_zeros(1)])
        ends = sampled.new_tensor([-1, 3, 7])

        results = []
        for kernels in (self.kernels, TWINS):
            state = Sequences(tokens.clone(), length.clone(), length + 2, limit.clone())
            results.append((kernels.accept(sampled, starts_of(rows), ends, state, most), *state))
        assert_close(*results)

    def lookup(self, slots: int, width: int, count: int) -> None:
        """Check on slots with 1 to `slots` different tokens, so matches have every length."""
        variety = torch.arange(1, slots + 1, device=self.device)[:, None]
        tokens = (self._integers(0, 2**20, slots, width) % variety).int()
        length = self._integers(0, width + 1, slots).int()
        length[-3:] = length.new_tensor([0, 1, width])
        assert_close(*(k.lookup(tokens, length, count) for k in (self.kernels, TWINS)))

    def ngram_table(self, slots: int, length: int, count: int) -> None:
        """Check learning, a few tokens a step, and then drafting from a table that has learned."""
        noise = self._integers(0, 3, slots, length) * (self._integers(0, 6, slots, length) == 0)
        # No two slots share a token, so their updates race only where two hashes collide.
        first = 8 * torch.arange(slots, device=self.device)[:, None]
        tokens = (first + torch.arange(length, device=self.device) % 5 + noise).int()
        tables = [tokens.new_zeros(2**22, dtype=torch.int64) for _ in range(2)]
        # Other contexts hold every second entry.
        tables[0][::2] = tables[1][::2] = 1 << 32 | 2 << 4
        known = torch.ones_like(tokens[:, 0])
        while (known < length).any():
            counts = torch.minimum(self._integers(0, count + 2, slots).int(), length - known)
            known += counts
            for kernels, table in zip((self.kernels, TWINS), tables, strict=True):
                kernels.learn(table, tokens, known, counts)
        wrong, used = int((tables[0] != tables[1]).sum()), int((tables[1] >> 32 > 1).sum())
        if wrong > used // 200:
            raise AssertionError(f"the table differs from its twin in {wrong} of {used} entries")

        known = self._integers(0, length + 1, slots).int()
        known[0] = 0
        copied, match = TWINS.lookup(tokens, known, count)
        chance = torch.rand(KINDS, generator=self.generator).to(self.device)
        for table in (tables[1], tables[1][:1]):
            inputs = (table, tokens, known, copied, match, chance)
            assert_close(self.kernels.guess(*inputs), TWINS.guess(*inputs))
