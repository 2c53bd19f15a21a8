"""A pipeline of three stages and two models, whose random samples all end properly."""

import json
from pathlib import Path

import pyarrow.parquet as pq

TOPICS = ["tides", "gears", "yeast", "owls", "rivers", "glass"]
SCORE = {"type": "object", "properties": {"score": {"enum": [1, 2, 3]}}, "required": ["score"]}
SCORE |= {"additionalProperties": False}
# These depend on the batch or on the clock.
MEASURED = ("seconds", "cached_tokens", "draft_tokens", "accepted_tokens", "decode_steps")


def three_stages(writer, judge, topics=TOPICS):
    """Writes the input to the current folder, and returns the job file's content."""
    Path("topics.jsonl").write_text("".join(json.dumps({"topic": t}) + "\n" for t in topics))
    return {
        "input": "topics.jsonl",
        "output": "out",
        "model": str(writer),
        "device": "cpu",
        "dtype": "float32",
        "speculate": "off",
        "kv-cache-memory-bytes": "8M",
        "max-tokens": 40,
        "stages": [
            {
                "name": "question",
                "prompt-template": "Ask: {{ topic }}",
                "regex": "[a-z]{8}",
                "n": 2,
            },
            {
                "name": "answer",
                "prompt-template": "{{ topic }} {{ question }}",
                "regex": "[a-z]{6}",
            },
            {
                "name": "verdict",
                "model": str(judge),
                "prompt-template": "{{ question }} {{ answer }}",
                "json-schema": SCORE,
            },
        ],
        "export": {"where": "verdict.score >= 2", "user": "question", "assistant": "answer"},
    }


def save(job):
    """JSON is YAML too. Returns the flag that reads it."""
    Path("job.yaml").write_text(json.dumps(job, indent=1))
    return "--job=job.yaml"


def rows_of(folder):
    table = pq.read_table(folder)
    return table.select([n for n in table.column_names if not n.endswith(MEASURED)]).to_pylist()


def everything(output):
    names = ("question", "answer", "verdict", "dataset/data")
    return {name: rows_of(Path(output, name)) for name in names}
