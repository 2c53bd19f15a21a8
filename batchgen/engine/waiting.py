"""The requests that wait for a slot, ordered so that those with a common prefix run together."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from batchgen.engine.capacity import Capacity
from batchgen.engine.pages import page_hashes
from batchgen.engine.plan import Admissions
from batchgen.engine.request import Request, Tokens


@dataclass(eq=False, slots=True)
class Entry:
    """A request with its known tokens hashed, so that a failed admission costs little."""

    request: Request
    tokens: Tokens
    hashes: list[bytes]
    turn: int = 0  # the pages after which a dialogue saves recurrent state for its next turn
    landmarks: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        # Landmarks are the page hashes by which a request is indexed: each of the first few, then
        # ever sparser, so that a long prompt costs few index entries.
        self.landmarks, page = [], 0
        while page < len(self.hashes):
            self.landmarks.append(self.hashes[page])
            page += 1 + page // 4

    @classmethod
    def of(cls, request: Request, capacity: Capacity) -> Self:
        tokens = request.known_tokens()
        if not capacity.prefix_caching:
            return cls(request, tokens, [])
        # A prompt that is scored takes the scores with a page, and generated tokens have none.
        shared = request.prompt if capacity.scores_prompts else tokens
        size = capacity.page_size
        # Chat templates write a prompt's last tokens otherwise once it is a past turn.
        turn = max(len(request.prompt) - size // 2, 0) // size if request.in_dialogue else 0
        return cls(request, tokens, page_hashes(shared, size, capacity.page_lookahead), turn)


class Waiting:
    """The queue. Its next request is the one that shares most pages with the last one taken.

    The oldest goes first if none shares any, or once `patience` others have overtaken it. Before
    all those come the requests that follow an earlier call, and then those that were put back.

    A request is indexed only up to the first landmark that no other waiting request has, which is
    enough to find it. It is indexed further when another one arrives with that landmark.
    """

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._due: OrderedDict[Entry, int] = OrderedDict()
        self._following: OrderedDict[Entry, None] = OrderedDict()
        self._holders: dict[bytes, OrderedDict[Entry, None]] = {}
        self._last_hashes: list[bytes] = []
        self._taken = 0

    def __len__(self) -> int:
        return len(self._due)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._due)

    def add(self, entry: Entry) -> None:
        self._due[entry] = self._taken + len(self._due) + self._patience
        if entry.request.follows:
            self._following[entry] = None
        for depth in range(len(entry.landmarks)):
            holders = self._index(entry, depth)
            if len(holders) == 1:
                break
            older = next(iter(holders))
            if len(holders) == 2 and depth + 1 < len(older.landmarks):
                self._index(older, depth + 1)

    def put_back(self, entry: Entry) -> None:
        """A preempted request goes first, while its pages may still be there."""
        self.add(entry)
        self._due[entry] = 0
        self._due.move_to_end(entry, last=False)
        if entry.request.follows:
            self._following.move_to_end(entry, last=False)

    def peek(self) -> Entry:
        if self._following:
            return next(iter(self._following))
        oldest, due = next(iter(self._due.items()))
        if self._taken < due:
            for digest in reversed(self._last_hashes):
                if digest in self._holders:
                    return next(iter(self._holders[digest]))
        return oldest

    def take(self, entry: Entry) -> None:
        self.remove(entry)
        self._last_hashes = entry.landmarks
        self._taken += 1

    def remove(self, entry: Entry) -> None:
        del self._due[entry]
        self._following.pop(entry, None)
        for digest in entry.landmarks:
            holders = self._holders.get(digest)
            if holders is None or entry not in holders:
                break
            del holders[entry]
            if not holders:
                del self._holders[digest]

    def _index(self, entry: Entry, depth: int) -> OrderedDict[Entry, None]:
        """List a request under one of its landmarks, and return all that are listed there."""
        holders = self._holders.setdefault(entry.landmarks[depth], OrderedDict())
        holders[entry] = None
        return holders


def describe_admissions(
    slots: list[int],
    running: Mapping[int, Entry],
    cached: NDArray[np.int32],  # [slots]: tokens that were found in the prefix cache
) -> Admissions:
    entries = [running[slot] for slot in slots]
    requests = [entry.request for entry in entries]
    return Admissions(
        slots=np.array(slots, np.int64),
        tokens=np.concatenate([entry.tokens for entry in entries]),
        length=np.array([len(entry.tokens) for entry in entries], np.int32),
        computed=cached.take(slots),
        prompt_length=np.array([len(r.prompt) for r in requests], np.int32),
        limit=np.array([r.limit for r in requests], np.int32),
        key=np.array([r.key for r in requests], np.int64),
        temperature=np.array([r.sampling.temperature for r in requests], np.float32),
        top_k=np.array([r.sampling.top_k for r in requests], np.int32),
        top_p=np.array([r.sampling.top_p for r in requests], np.float32),
        min_p=np.array([r.sampling.min_p for r in requests], np.float32),
        thinking=np.array([r.sample.begins_thinking for r in requests], np.bool_),
        constraints=[r.constraint for r in requests],
    )
