"""Checks of the small kernels of a step: batching, acceptance and drafting."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

from batchgen_kernels import REFERENCE
from batchgen_kernels.acceptance import MAX_TRIES, Tallies
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks.base import RandomInputs, starts_of
from batchgen_kernels.draft_model import DEPTHS, LEVELS, DraftCache
from batchgen_kernels.ngrams import BUCKETS
from batchgen_kernels.step_state import (
    ChainState,
    Chosen,
    Proposed,
    Report,
    Sequences,
    StepPlan,
    Work,
)

# Few different tokens, so that drafts are often right and end tokens are frequent.
VOCAB = 12
SLOT_PAGES = 5
WIDTH = SLOT_PAGES * PAGE_SIZE


class StepState(NamedTuple):
    sequences: Sequences
    work: Work
    report: Report
    chosen: Chosen
    proposed: Proposed
    chain: ChainState


class StepChecks(RandomInputs):
    def step(self, slots: int, drafts: int) -> None:
        """Check every bookkeeping kernel that an engine with these slots and drafts can use."""
        self.batching(slots)
        self.allot_drafts(slots, drafts)
        self.acceptance(slots, drafts + 1)
        if drafts:
            self.proposals(slots, drafts)
            self.chains(slots, drafts)
            self.catching_up(slots, drafts)
            # These kernels run one program per slot, so more slots would test nothing new.
            self.lookup(min(max(slots, 3), 16), 1500, drafts)
            self.ngram_table(min(slots, 6), 60 if slots >= 6 else 20, drafts)

    def batching(self, slots: int) -> None:
        """Check with idle slots, chunks and padding, for a model and for an EAGLE-3 head."""
        fed = self._ints(0, 6, slots) * self._ints(0, 2, slots)
        fed[-1] = 2 * PAGE_SIZE + 1
        first, prompt_length = self._ints(0, WIDTH - 2 * PAGE_SIZE - 1, 2, slots)
        rows = torch.minimum(fed, self._ints(0, 4, slots))
        query_start, logit_start = starts_of(fed), starts_of(rows)
        tokens = self._ints(1, 2**17, slots, WIDTH + 1)
        self._agree("prefix_sums", fed)
        for shift, groups, padding in ((0, 1, 0), (1, 3, 7)):
            # A large pool's slot mapping doesn't fit 32 bits.
            table = self._ints(1, 2**28, groups, slots, SLOT_PAGES)
            size = int(fed.sum()) + padding
            self._agree("pack", tokens, table, first, query_start, size, shift)
            size = max(int(rows.sum()) + padding, 1)
            self._agree("logit_rows", logit_start, query_start, first, prompt_length, size, shift)

    def allot_drafts(self, slots: int, drafts: int) -> None:
        """Check `allot_drafts` with many ties, and budgets from zero to more than is proposed."""
        sequences, work, report, chosen, *_ = self._state(slots, drafts)
        # Most slots reach their last known token, and a few have finished.
        feed = (sequences.length - sequences.computed - self._one_in(5, slots)).clamp(min=0)
        sequences.limit.copy_(sequences.length.where(self._one_in(8, slots) > 0, sequences.limit))
        everything = slots * drafts
        for total, max_draft_len in (
            (0, 9),
            (1, 9),
            (everything // 5, 99),
            (slots, 2),
            (everything, 99),
        ):
            plan = self._plan(feed, drafts=total, max_draft_len=max_draft_len)
            self._agree("allot_drafts", plan, sequences, chosen, work, report)

    def acceptance(self, slots: int, most: int) -> None:
        """Check `accept` with mostly right drafts, frequent end tokens and near limits."""
        sequences, work, report, *_ = self._state(slots, most - 1)
        rows, depth = self._ints(0, most + 1, slots), torch.arange(most)
        drafts = sequences.tokens.gather(1, sequences.length[:, None] + depth)
        sampled = (drafts + self._one_in(6, slots, most))[depth < rows[:, None]]
        sampled = torch.cat([sampled, sampled.new_zeros(1)])
        inputs = (starts_of(rows), sampled.new_tensor([-1, 3, 7]), sequences, work)
        self._agree("accept", sampled, None, *inputs, report)
        report = report._replace(logprobs=self._uniform(slots, most))
        self._agree("accept", sampled, self._uniform(len(sampled)).log(), *inputs, report)

    def proposals(self, slots: int, drafts: int) -> None:
        """Check `calibrate` below and above MAX_TRIES, and `choose_drafts` with two drafters."""
        sequences, work, report, chosen, proposed, _ = self._state(slots, drafts)
        proposed.tokens.copy_(report.tokens[:, :-1] + self._one_in(5, slots, drafts))
        tries = (2 * MAX_TRIES * self._uniform(BUCKETS) ** 4).round()
        hits, chance, prior_hits = self._uniform(3, BUCKETS)
        tallies = Tallies(tries, (tries * hits).round(), chance, 8 * prior_hits, 8.0)
        self._agree("calibrate", proposed, tallies, report)
        chance[0] = 0
        for drafter in range(2):
            self._agree(
                "choose_drafts", drafter, proposed, chance**0.2, sequences, work, chosen, report
            )

    def chains(self, slots: int, drafts: int) -> None:
        """Check draft chains, with slots that reach their limit or the drafter's max context."""
        sequences, work, _, _, proposed, chain = self._state(slots, drafts)
        for most in (slots // 3, slots):
            plan = self._plan(work.fed, pass_slots=most)
            self._agree("begin_eagle_chains", chain, sequences, work, plan, WIDTH // 2)
        rows = int(chain.going.sum()) + 1
        drawn = (self._ints(0, 2**17, rows), (1.2 * self._uniform(rows)).clamp(max=1))
        for shift in range(2):
            state = (starts_of(chain.going), chain, proposed, sequences)
            self._agree("extend_chains", *drawn, *state, WIDTH // 2, shift)

    def catching_up(self, slots: int, drafts: int) -> None:
        """Check the draft cache with shared pages, tied lags, and tight and loose pass limits."""
        sequences, work, _, _, proposed, chain = self._state(slots, drafts)
        pages = 2 * slots + SLOT_PAGES
        cached = (sequences.computed - self._ints(0, 7, slots) ** 2).clamp(min=0)
        table = self._ints(1, pages, slots, SLOT_PAGES)
        cache = DraftCache(table, self._ints(0, 3, pages) > 0, cached)
        self._agree("skip_cached", cache, sequences, torch.arange(slots).flip(0)[::2].clone())
        actual = sequences.tokens.gather(1, cached[:, None] + torch.arange(drafts))
        proposed.tokens.copy_(actual + self._one_in(5, slots, drafts))
        self._agree("keep_accepted_kv", cache, chain, proposed, sequences)
        for most_slots, tokens in ((slots // 4, 2**30), (slots, slots), (slots, slots * WIDTH)):
            plan = self._plan(work.fed, pass_slots=most_slots, pass_tokens=tokens)
            self._agree("begin_catch_up", cache, chain, sequences, work, plan, WIDTH - 9)

    def lookup(self, slots: int, width: int, count: int) -> None:
        """Check on slots with 1 to `slots` different tokens, so matches have every length."""
        variety = torch.arange(1, slots + 1, device=self.device)[:, None]
        tokens = (self._integers(0, 2**20, slots, width) % variety).int()
        length = self._integers(0, width + 1, slots).int()
        length[-3:] = length.new_tensor([0, 1, width])
        assert_close(*(k.lookup(tokens, length, count) for k in (self.kernels, REFERENCE)))

    def ngram_table(self, slots: int, length: int, count: int) -> None:
        """Check learning, a few tokens a step, and then drafting from a table that has learned."""
        noise = self._integers(0, 3, slots, length) * (self._integers(0, 6, slots, length) == 0)
        # No two slots share a token, so their updates race only where two hashes collide.
        first = 8 * torch.arange(slots, device=self.device)[:, None]
        tokens = (first + torch.arange(length, device=self.device) % 5 + noise).int()
        tables = [tokens.new_zeros(2**22, dtype=torch.int64) for _ in range(2)]
        # Fill every second entry with another context's tag, to exercise collisions.
        tables[0][::2] = tables[1][::2] = 1 << 32 | 2 << 4
        known = torch.ones_like(tokens[:, 0])
        while (known < length).any():
            counts = torch.minimum(self._integers(0, count + 2, slots).int(), length - known)
            known += counts
            for kernels, table in zip((self.kernels, REFERENCE), tables, strict=True):
                kernels.learn(table, tokens, known, counts)
        wrong, used = int((tables[0] != tables[1]).sum()), int((tables[1] >> 32 > 1).sum())
        if wrong > used // 200:
            raise AssertionError(
                f"the table differs from its reference in {wrong} of {used} entries"
            )

        known = self._integers(0, length + 1, slots).int()
        known[0] = 0
        copied, match = REFERENCE.lookup(tokens, known, count)
        chance = torch.rand(BUCKETS, generator=self.generator).to(self.device)
        for table in (tables[1], tables[1][:1]):
            inputs = (table, tokens, known, copied, match, chance)
            assert_close(self.kernels.guess(*inputs), REFERENCE.guess(*inputs))

    def _agree(self, name: str, *arguments: Any) -> None:
        """Compare a kernel with its reference, in its result and in what it writes in place.

        The reference runs on the CPU, where the order of its sums is fixed.
        """

        def outcome(kernel: Any, device: torch.device) -> list[Tensor]:
            copies = tree_map_only(Tensor, lambda x: x.to(device, copy=True), arguments)
            leaves = tree_leaves((kernel(*copies), copies))
            return [leaf.cpu() for leaf in leaves if isinstance(leaf, Tensor)]

        found = outcome(getattr(self.kernels, name), self.device)
        expected = outcome(getattr(REFERENCE, name), torch.device("cpu"))
        assert_close(found, expected, rtol=1e-6, atol=1e-30, msg=lambda text: f"{name}: {text}")

    def _state(self, slots: int, drafts: int) -> StepState:
        """Return plausible inputs. The outputs start as random values, so a missed write shows."""
        length = self._ints(1, WIDTH, slots)
        sequences = Sequences(
            tokens=self._ints(0, VOCAB, slots, WIDTH + drafts),
            length=length,
            computed=(length - self._ints(1, 4, slots)).clamp(min=0),
            limit=(length + self._ints(1, 2 * drafts + 4, slots)).clamp(max=WIDTH),
        )
        work = Work._make([*self._ints(0, 9, 4, slots), self._ints(0, 5, slots) > 0])
        report = Report(
            self._ints(0, drafts + 2, slots),
            self._ints(0, VOCAB, slots, drafts + 1),
            verified=self._ints(0, drafts + 1, slots),
            source=self._ints(0, drafts + 1, slots),
            behind=self._ints(0, drafts + 1, slots),
            confidence=self._uniform(slots, 2, drafts),
        )
        # Few different chances, so that confidences tie, within a slot and between slots.
        chances = torch.tensor([0, 0.3, 0.55, 0.9, 0.9, 0.97, 1, 1])
        confidence = chances[self._ints(0, len(chances), slots, drafts)].cumprod(1)
        # Most drafts share a few buckets, so that many programs count the same one.
        buckets = self._ints(0, DEPTHS * LEVELS, slots, drafts) ** 2 // 6
        first, fed = self._ints(0, 9, 2, slots)
        chain = ChainState(first, fed, self._ints(0, 2, slots), self._ints(0, drafts or 1, slots))
        return StepState(
            *(sequences, work, report),
            Chosen(confidence, source=self._ints(0, 3, slots)),
            Proposed(self._ints(0, VOCAB, slots, drafts), buckets),
            chain,
        )

    def _plan(self, feed: Tensor, **numbers: int) -> StepPlan:
        return StepPlan(feed, *feed.new_tensor([numbers.get(n, 0) for n in StepPlan._fields[1:]]))

    def _ints(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator, dtype=torch.int32)

    def _one_in(self, count: int, *shape: int) -> Tensor:
        return (self._ints(0, count, *shape) == 0).int()

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)
