"""A job's identity, which its manifest, its parts and the names of its work folders carry."""

import hashlib
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from batchgen.errors import Failure


def random_id() -> str:
    return uuid.uuid4().hex[-16:]


@dataclass(frozen=True)
class Identity:
    """Each round has an id too, since two copies of one output can be reopened differently."""

    job: str
    rounds: tuple[str, ...]  # up to the current one. It is "" if the first release began the round

    @classmethod
    def new(cls) -> Self:
        return cls(random_id(), (random_id(),))

    @classmethod
    def of(cls, manifest: dict[str, Any]) -> Self:
        """From a manifest's record. The first release wrote none, so its start time stands in."""
        if "identity" in manifest:
            return cls(manifest["identity"]["job"], tuple(manifest["identity"]["rounds"]))
        job = hashlib.blake2b(manifest["created"].encode(), digest_size=8).hexdigest()
        return cls(job, ("",) * (manifest.get("round", 0) + 1))

    @property
    def round(self) -> int:
        return len(self.rounds) - 1

    @property
    def from_first_release(self) -> bool:
        return not self.rounds[0]

    def next_round(self) -> "Identity":
        return Identity(self.job, (*self.rounds, random_id()))

    def continues(self, earlier: "Identity") -> bool:
        """Whether this is the same job, in the same round or in one that followed it."""
        return self.job == earlier.job and self.rounds[: len(earlier.rounds)] == earlier.rounds


def replaced(root: Path) -> Failure:
    return Failure(
        f"{root} no longer holds the job that this command was working on: the folder was "
        "deleted, moved or replaced. Nothing was written to any other job."
    )
