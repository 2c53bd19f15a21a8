"""The rollout of tools.yaml."""

import re
from typing import Any, TypedDict

import batchgen

MOST_TURNS = 4
SENTENCE = r"[A-Z0-9][A-Za-z0-9 ,']{5,100}\."
ITEMS = ["bolts", "hinges", "nails", "screws", "washers"]
ARGUMENTS = {
    "type": "object",
    "properties": {"item": {"type": "string", "enum": ITEMS}},
    "required": ["item"],
    "additionalProperties": False,
}
COUNT_STOCK = {
    "name": "count_stock",
    "description": "How many of an item the warehouse has.",
    "parameters": ARGUMENTS,
}
TOOLS = [{"type": "function", "function": COUNT_STOCK}]


class Episode(TypedDict):
    messages: list[batchgen.Message]
    tools: list[dict[str, Any]]


async def use_tools(row: dict[str, Any], llm: batchgen.LLM) -> Episode | None:
    stock = {item: llm.random.randrange(10, 1000) for item in ITEMS}
    item = llm.random.choice(ITEMS)

    def call_tool(name: str, arguments: dict[str, Any]) -> str:
        wanted = str(arguments.get("item"))
        if name != "count_stock" or wanted not in stock:
            return "There is no such tool or item."
        return f"{stock[wanted]} {wanted} are in stock."

    chat: list[batchgen.Message] = [{"role": "user", "content": f"How many {item} are in stock?"}]
    # A schema forces the first call, which a small model would not make by itself.
    forced = await llm.generate(chat, tools=TOOLS, json_schema=ARGUMENTS)
    turn: batchgen.Message = {"role": "assistant", "content": ""}
    turn["tool_calls"] = [
        {"type": "function", "function": {"name": "count_stock", "arguments": forced.json()}}
    ]
    for _ in range(MOST_TURNS):
        chat.append(turn)
        for call in turn["tool_calls"]:
            chat.append({"role": "tool", "content": call_tool(**call["function"])})
        turn = (await llm.generate(chat, tools=TOOLS)).message
        if "tool_calls" not in turn or turn in chat:
            break
    if not re.fullmatch(SENTENCE, turn["content"]) or "tool_calls" in turn:
        # It repeats a call, or writes markup where the answer should be.
        turn = (await llm.generate(chat, tools=TOOLS, regex=SENTENCE)).message
    is_right = re.findall(r"\d+", turn["content"]) == [str(stock[item])]
    return {"messages": [*chat, turn], "tools": TOOLS} if is_right else None
