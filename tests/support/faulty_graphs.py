"""A recorder whose tapes go wrong at a chosen point. It can be sent to another rank."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves

from tape import Tape

# A graph's first replay follows its capture, and its second follows all captures.
RECHECK = 2


def replay_wrongly(tape):
    """Garble every byte that the replay changes, be it in the KV cache, the tokens or elsewhere."""
    tensors = [leaf for leaf in tree_leaves([c[1:3] for c in tape.calls]) if torch.is_tensor(leaf)]
    storages = {s.data_ptr(): s for s in (t.untyped_storage() for t in tensors if not t.is_mkldnn)}
    memory = [torch.empty(0, dtype=torch.uint8).set_(storage) for storage in storages.values()]
    before = [part.clone() for part in memory]
    tape()
    for part, old in zip(memory, before, strict=True):
        part[part != old] ^= 0x15


@dataclass
class FaultyRecorder:
    """The fault is on `rank`, in its graphs with or without collectives from number `graph` on.

    It is an error for the capture to raise, "later captures", or the number of the wrong replay.
    """

    fault: Exception | str | int | None = None
    graph: int = 0
    collectives: bool = False
    rank: int = 0
    log: Path | None = None  # a folder, where each rank lists its replays of collectives
    tapes: list = field(default_factory=list)

    def __call__(self, function):
        rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.tapes.append(tape := Tape(function))
        alike = [other for other in self.tapes if other.has_collectives == self.collectives]
        chosen = rank == self.rank and tape in alike[self.graph :]
        fault, captures, replays = self.fault if chosen else None, len(self.tapes), 0
        if isinstance(fault, Exception):
            raise fault

        def replay():
            nonlocal replays
            replays += 1
            if self.log and tape.has_collectives:
                with (self.log / f"rank-{rank}").open("a") as file:
                    print(function.args, file=file)
            if fault == replays or (fault == "later captures" and len(self.tapes) > captures):
                replay_wrongly(tape)
            else:
                tape()

        return replay
