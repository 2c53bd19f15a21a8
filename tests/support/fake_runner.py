"""A runner without a model, which checks every read and write of its pretend KV cache."""

import random
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from batchgen.engine.capacity import ONE_GROUP, Capacity
from batchgen.engine.engine import Engine
from batchgen.engine.plan import SPARE_PAGE, DrafterInfo, OutOfMemory, StepResult, Timing
from batchgen.engine.request import Request
from batchgen.engine.stops import StopRules
from batchgen.settings import Sampling

END = 0


def next_token(key, tokens):
    """The pretend model: a token from 0 to 26 that depends on the key and the whole context."""
    return hash((key, *tokens)) % 27


def decode(tokens):
    return "".join(chr(ord("a") + token - 1) for token in tokens)


@dataclass
class Slot:
    tokens: list
    computed: int
    limit: int
    key: int
    drafts: list = field(default_factory=list)


class FakeRunner:
    """It runs out of memory halfway through any step of more than `memory` tokens."""

    def __init__(
        self, capacity, steps_ahead=0, seed=0, accuracy=0.7, model=next_token, memory=10**9
    ):
        self.steps_ahead = steps_ahead
        self.drafters = [DrafterInfo("fake", 0.1)] if capacity.drafts else []
        self.capacity = capacity
        self.accuracy = accuracy
        self.model = model
        self.memory = memory
        self.random = random.Random(seed)
        self.slots, self.table, self.cache = {}, {}, {}
        # Each row of recurrent state, as the hashes of the prefixes that it can go on from.
        self.states = {}
        self.results = deque()
        self.plans = []

    def launch(self, plan):
        assert len(self.results) <= self.steps_ahead
        assert 0 < plan.tokens <= self.capacity.step_tokens
        self.plans.append(plan)
        if plan.tokens > self.memory:
            self.cache.clear()
            self.states.clear()
            raise OutOfMemory("No room.")
        self.apply(plan)
        live = {
            number: slot
            for number, slot in self.slots.items()
            if plan.feed[number] and len(slot.tokens) < slot.limit
        }
        budget, written, groups = plan.drafts, set(), self.capacity.groups
        seen_from, prefixes = {}, {}
        for number, slot in live.items():
            slot.drafts = slot.drafts[: min(budget, plan.max_draft_len)]
            budget -= len(slot.drafts)
            end = slot.computed + plan.feed[number]
            assert end <= len(slot.tokens)
            fed = slot.tokens[:end] + slot.drafts
            prefixes[number] = list(accumulate(fed, lambda *pair: hash(pair), initial=-2))[1:]
            if self.capacity.snapshots:
                before = prefixes[number][slot.computed - 1]
                assert slot.computed == 0 or before in self.states[number]
                self.states[number] = prefixes[number][end - 1 :]
            for position in range(slot.computed, len(fed)):
                for group in range(groups.size):
                    kv_slot = self.kv_slot(number, position, group)
                    assert kv_slot not in written and kv_slot[0] != SPARE_PAGE
                    written.add(kv_slot)
                    self.cache[kv_slot] = group, prefixes[number][position]
            seen_from[number] = max(slot.computed - groups.window + 1, 0)
            slot.computed = end

        depth = plan.passes[0].depth if plan.passes else 0
        table = np.zeros((self.capacity.slots, self.capacity.drafts + 4), np.int32)
        for number, slot in live.items():
            for group in range(groups.size):
                for position in range(seen_from[number] * (group >= groups.full), slot.computed):
                    expected = group, prefixes[number][position]
                    assert self.cache[self.kv_slot(number, position, group)] == expected
            if slot.computed == len(slot.tokens):
                verified, new = len(slot.drafts), self.accept(slot)
                row = [len(new), verified, self.propose(number, slot, depth), *new]
                table[number, : len(row)] = row
        assert np.count_nonzero(table[:, 0]) <= plan.sampling_slots
        counts, verified, proposed = table[:, :3].T
        steps = np.arange(self.capacity.drafts)
        confidence = (self.accuracy ** (steps + 1) * (steps < proposed[:, None]))[:, None]
        timing, zeros = Timing(1 + plan.tokens / 100), 0 * counts
        self.results.append(
            StepResult(counts, table[:, 3:], verified, zeros, zeros[None], confidence, timing)
        )

    def collect(self):
        return self.results.popleft()

    def apply(self, plan):
        for source, target in plan.state_copies:
            assert max(source, target) in range(self.capacity.slots + self.capacity.snapshots)
            self.states[target] = self.states[source]
        if (new := plan.admissions) is not None:
            for i, tokens in enumerate(np.split(new.tokens, new.length.cumsum()[:-1])):
                self.slots[new.slots[i]] = Slot(
                    tokens.tolist(), int(new.computed[i]), int(new.limit[i]), int(new.key[i])
                )
                self.table[new.slots[i]] = {}
        for number, logical, *pages in plan.new_pages.tolist():
            assert SPARE_PAGE not in pages[: self.capacity.groups.full]
            assert logical < self.capacity.slot_pages
            self.table[number][logical] = pages
        assert len({(slot, logical) for slot, logical, *_ in plan.new_pages}) == len(plan.new_pages)

    def kv_slot(self, number, position, group=0):
        logical, offset = divmod(position, self.capacity.page_size)
        return self.table[number][logical][group], offset

    def accept(self, slot):
        before = len(slot.tokens)
        for draft in [*slot.drafts, None]:
            slot.tokens.append(self.model(slot.key, slot.tokens))
            if slot.tokens[-1] <= END:
                slot.limit = len(slot.tokens)
            if slot.tokens[-1] != draft or len(slot.tokens) == slot.limit:
                break
        slot.computed = len(slot.tokens) - 1
        return slot.tokens[before:]

    def propose(self, number, slot, depth):
        slot.drafts = []
        for _ in range(min(depth, slot.limit - len(slot.tokens) - 1)):
            # A draft model would write here, so the page must be reserved.
            self.kv_slot(number, len(slot.tokens) + len(slot.drafts) - 1)
            right = self.random.random() < self.accuracy
            slot.drafts.append(self.model(slot.key, slot.tokens + slot.drafts) if right else 99)
        return len(slot.drafts)


def fake_engine(
    slots=4,
    step_tokens=32,
    pages=200,
    drafts=0,
    strings=(),
    groups=ONE_GROUP,
    fixed=True,
    snapshots=0,
    **options,
):
    """An engine and its runner."""
    capacity = Capacity(
        slots=slots,
        step_tokens=step_tokens,
        pages=pages,
        page_size=4,
        context=256,
        drafts=drafts,
        groups=groups,
        fixed_drafts=fixed,
        snapshots=snapshots,
    )
    runner = FakeRunner(capacity, **options)
    return Engine(runner, capacity, StopRules((END,), strings, decode)), runner


def allow_preemption(engine):
    """Admit whatever fits now, as if the forecast of lengths were badly wrong."""
    engine._scheduler._will_fit = lambda request, fresh, spare: spare >= 0
    return engine


def drain(engine, requests):
    for request in requests:
        engine.add(request)
    finished = []
    for _ in range(100_000):
        if engine.idle:
            return finished
        finished += engine.step()
    raise AssertionError("the engine does not finish")


def converse(engine, openings, turns, max_tokens, added=(1, 2, 3), cached=True, delay=0, **options):
    """Each dialogue's requests. A turn's prompt is the last one, its reply, and `added`.

    It is asked `delay` steps after the last one has finished.
    """
    dialogues, finished = [[] for _ in openings], deque([[]] * delay)

    def ask(row, tokens):
        prompt, turn = np.array(tokens, np.int32), len(dialogues[row])
        flags = {"in_dialogue": cached, "follows": turn > 0} | options
        dialogues[row].append(Request(row, 0, prompt, max_tokens, Sampling(), row, **flags))
        engine.add(dialogues[row][-1])

    for row, opening in enumerate(openings):
        ask(row, opening)
    while not engine.idle or any(finished):
        finished.append(engine.step())
        for done in finished.popleft():
            if len(dialogues[done.row_index]) < turns:
                ask(done.row_index, [*done.known_tokens(), *added])
    return dialogues
