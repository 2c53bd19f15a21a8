"""Where a completion ends, and its text."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StopRules:
    end_tokens: tuple[int, ...]
    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]
    min_tokens: int = 0  # a stop string counts only if it begins after this many
    loops: bool = False

    @property
    def reach(self) -> int:
        """How many earlier tokens a stop string can lie in, with room for split characters."""
        return max(len(string.encode()) for string in self.strings) + 4

    def holds_string(self, tokens: list[int], start: int = 0) -> bool:
        text = self.decode(tokens)
        return any(text.find(string, start) >= 0 for string in self.strings)

    def find_string(self, tokens: list[int]) -> int | None:
        """The fewest leading tokens whose text holds a stop string."""
        start = self._start(tokens)
        if not self.holds_string(tokens, start):
            return None
        return bisect_left(
            range(len(tokens)), True, key=lambda n: self.holds_string(tokens[:n], start)
        )

    def text(self, tokens: list[int]) -> str:
        """A finished sample's text, without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.end_tokens else tokens)
        start = self._start(tokens)
        found = [place for string in self.strings if (place := text.find(string, start)) >= 0]
        return text[: min(found, default=len(text))]

    def _start(self, tokens: list[int]) -> int:
        counted = self.min_tokens and self.strings
        return len(self.decode(tokens[: self.min_tokens])) if counted else 0
