"""Where a completion ends, and its text."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class StopRules:
    end_tokens: tuple[int, ...]
    strings: tuple[str, ...]
    decode: Callable[[list[int]], str]

    @property
    def reach(self) -> int:
        """How many earlier tokens a stop string can lie in, with room for split characters."""
        return max(len(string.encode()) for string in self.strings) + 4

    def holds_string(self, tokens: list[int]) -> bool:
        if not self.strings:
            return False
        text = self.decode(tokens)
        return any(string in text for string in self.strings)

    def find_string(self, tokens: list[int]) -> int | None:
        """The fewest leading tokens whose text holds a stop string."""
        if not self.holds_string(tokens):
            return None
        return bisect_left(range(len(tokens)), True, key=lambda n: self.holds_string(tokens[:n]))

    def text(self, tokens: list[int]) -> str:
        """A finished sample's text, without its end token or stop string."""
        text = self.decode(tokens[:-1] if tokens[-1] in self.end_tokens else tokens)
        starts = [text.index(string) for string in self.strings if string in text]
        return text[: min(starts, default=len(text))]
