"""The rollout of maths.yaml."""

import re
from typing import Any, TypedDict

import batchgen

ROUNDS, AT_ONCE = 4, 4


class Solved(TypedDict):
    chosen: str
    rejected: str | None
    tries: int


def numbers_in(text: str) -> list[float]:
    return [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))]


async def solve(row: dict[str, Any], llm: batchgen.LLM) -> Solved | None:
    answer = float(row["answer"])
    right: list[str] = []
    wrong: list[str] = []
    for rounds in range(1, ROUNDS + 1):
        for reply in await llm.generate(row["problem"], n=AT_ONCE):
            if reply.finish_reason != "stop":
                continue
            # A solution that has the answer, but not as its last number, could be either.
            if numbers_in(reply.text)[-1:] == [answer]:
                right.append(reply.text)
            elif answer not in numbers_in(reply.text):
                wrong.append(reply.text)
        if right:
            return {
                "chosen": right[0],
                "rejected": next(iter(wrong), None),
                "tries": rounds * AT_ONCE,
            }
    return None
