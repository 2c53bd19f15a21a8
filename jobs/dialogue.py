"""The rollout of dialogue.yaml."""

from typing import Any

import batchgen

TURNS = 4
ONE_QUESTION = r"(How|What|Which|Why|Can|Should) [^?.:\n]{10,150}\?"


async def converse(row: dict[str, Any], llm: batchgen.LLM) -> list[batchgen.Message] | None:
    chat: list[batchgen.Message] = []
    # The user's side is a chat of its own, with the roles swapped. Both only grow at their end, so
    # each turn finds the earlier ones in the cache.
    as_user: list[batchgen.Message] = [
        {"role": "system", "content": f"You are {row['persona']}. You ask an adviser for help."},
        {"role": "user", "content": "I am your adviser. What would you like to ask me?"},
    ]
    for _ in range(TURNS):
        question = await llm.generate(as_user, regex=ONE_QUESTION, temperature=1.0)
        asked: batchgen.Message = {"role": "user", "content": question.text}
        answer = await llm.generate([*chat, asked])
        if answer.finish_reason != "stop":
            break
        chat += [asked, answer.message]
        as_user += [question.message, {"role": "user", "content": f"{answer.text}\n\nAsk me more."}]
    return chat or None
