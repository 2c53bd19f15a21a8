"""A four-turn dialogue's use of the prefix cache, and its speed beside a plain job's.

    python benchmarks/rollouts.py PROMPTS.parquet [RUN-FLAGS]

The prompts are chats in the column `messages`. The plain job runs the very chats that the
dialogues' calls had. For equal lengths, give --min-tokens and --max-tokens the same value.
"""

import asyncio
import json
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

import batchgen

FOLLOW_UPS = ("Why is that?", "Give me an example.", "Now say it more simply.")
WAIT_SECONDS = 0.05
REPEATS = 3


class Dialogue(TypedDict):
    chat: list[batchgen.Message]
    earlier_tokens: int  # over the later turns: the prompt and the reply of the turn before


async def converse(row: dict[str, Any], llm: batchgen.LLM) -> Dialogue:
    chat: list[batchgen.Message] = []
    lengths = []
    for question in (row["messages"][-1]["content"], *FOLLOW_UPS):
        await asyncio.sleep(WAIT_SECONDS if chat else 0)
        chat.append({"role": "user", "content": question})
        reply = await llm.generate(chat)
        chat.append(reply.message)
        lengths.append(reply.prompt_tokens + reply.completion_tokens)
    return {"chat": chat, "earlier_tokens": sum(lengths[:-1])}


def tokens_a_second(output: Path, *flags: object) -> float:
    command = [sys.executable, "-m", "batchgen", "run", "--output", output, *flags]
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    status = batchgen.status(output)
    if status["errors"]:
        sys.exit(f"{status['errors']} samples failed.")
    return status["completion_tokens"] / status["engine_seconds"]


def main(prompts: str, *flags: str) -> None:
    import pyarrow.parquet as pq

    ratios = []
    for _ in range(REPEATS):
        with TemporaryDirectory() as temporary:
            folder, rollout = Path(temporary), f"--rollout={__file__}:converse"
            speed = tokens_a_second(folder / "rollout", "--input", prompts, rollout, *flags)
            rows = pq.read_table(folder / "rollout").to_pylist()
            turns = [
                [{"role": m["role"], "content": m["content"]} for m in row["chat"][:end]]
                for row in rows
                for end in range(1, len(row["chat"]), 2)
            ]
            lines = (json.dumps({"messages": chat}) + "\n" for chat in turns)
            (folder / "turns.jsonl").write_text("".join(lines))
            others = [flag for flag in flags if not flag.startswith("--max-examples")]
            plain = tokens_a_second(folder / "plain", "--input", folder / "turns.jsonl", *others)
            found = pq.read_table(folder / "plain")["cached_tokens"].to_pylist()
        ratios.append(speed / plain)
        print(f"rollout {speed:,.0f} tokens/s, plain {plain:,.0f}: {ratios[-1]:.2f}x", flush=True)
    print(f"Median: {statistics.median(ratios):.2f}x")
    # First turns find the chat template's opening in the cache, which is no later turn's gain.
    cached = sum(row["cached_tokens"] for row in rows) - sum(found[:: 1 + len(FOLLOW_UPS)])
    earlier = sum(row["earlier_tokens"] for row in rows)
    print(f"Later turns found {cached / earlier:.1%} of their earlier tokens in the cache")


if __name__ == "__main__":
    main(*sys.argv[1:])
