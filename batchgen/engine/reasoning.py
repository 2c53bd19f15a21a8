"""Tells a reasoning model's thinking from its answer. `tags` are the start tag and the end tag."""

from collections.abc import Callable, Sequence

TAIL_TOKENS = 32


def opens_thinking(
    prompt: Sequence[int], tags: Sequence[str], decode: Callable[[list[int]], str]
) -> bool:
    """Some chat templates write the start tag themselves, as the last thing in the prompt."""
    return bool(tags) and decode(list(prompt[-TAIL_TOKENS:])).rstrip().endswith(tags[0])


def split_thinking(text: str, tags: Sequence[str], opened: bool) -> tuple[str | None, str]:
    """The thinking, if there is any, and the answer, which is empty if the thinking never ends."""
    start, end = tags
    if text.lstrip().startswith(start):
        text = text.lstrip().removeprefix(start)
    elif not opened:
        return None, text
    thinking, closed, answer = text.partition(end)
    return (thinking.strip("\n") if closed else thinking.lstrip("\n")), answer.lstrip("\n")


def join_thinking(thinking: str | None, answer: str, tags: Sequence[str], opened: bool) -> str:
    """The text that was split, with the line breaks that most models put around the tags."""
    if thinking is None:
        return answer
    start, end = tags
    return ("" if opened else f"{start}\n") + thinking + (answer and f"\n{end}\n\n{answer}")
