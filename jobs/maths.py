"""The rollout of maths.yaml."""

import re
from typing import Any, TypedDict

import batchgen

ROUNDS, AT_ONCE = 4, 4


class Solved(TypedDict):
    chosen: str
    rejected: str | None
    tries: int


def is_right(solution: str, answer: str) -> bool:
    """Whether the solution's last number is the answer."""
    numbers = re.findall(r"-?\d+(?:\.\d+)?", solution.replace(",", ""))
    return bool(numbers) and float(numbers[-1]) == float(answer)


async def solve(row: dict[str, Any], llm: batchgen.LLM) -> Solved | None:
    right: list[str] = []
    wrong: list[str] = []
    for rounds in range(1, ROUNDS + 1):
        for reply in await llm.generate(row["problem"], n=AT_ONCE):
            if reply.finish_reason == "stop":
                (right if is_right(reply.text, row["answer"]) else wrong).append(reply.text)
        if right:
            return {
                "chosen": right[0],
                "rejected": next(iter(wrong), None),
                "tries": rounds * AT_ONCE,
            }
    return None
