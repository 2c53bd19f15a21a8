"""The recipes with rollouts, from their job file to a dataset, on a real model."""

import json
import re

import datasets
import pytest

from command import ROOT, invoke
from real_model import NAME, REVISION

pytestmark = pytest.mark.slow


def dataset_of(recipe, tmp_path, monkeypatch, *flags):
    monkeypatch.chdir(ROOT)
    small = (f"--model={NAME}", f"--revision={REVISION}", "--device=cpu", "--dtype=float32")
    invoke("run", "--job", f"jobs/{recipe}.yaml", "--output", tmp_path / "out", *small, *flags)
    folder, cache = str(tmp_path / "out/dataset"), tmp_path / "cache"
    return datasets.load_dataset(folder, split="train", cache_dir=cache).to_list()


def last_number(text):
    return float(["nan", *re.findall(r"-?\d+(?:\.\d+)?", text.replace(",", ""))][-1])


def test_maths_pairs_a_right_solution_with_a_wrong_one(tmp_path, monkeypatch):
    answers = {f"What is {a} + {b}? Be brief.": a + b for a, b in ((2, 3), (7, 8), (12, 9), (4, 4))}
    lines = (json.dumps({"problem": p, "answer": str(a)}) for p, a in answers.items())
    (source := tmp_path / "sums.jsonl").write_text("\n".join(lines))
    pairs = dataset_of("maths", tmp_path, monkeypatch, "--input", source)
    assert pairs
    for pair in pairs:
        answer = answers[pair["prompt"][-1]["content"]]
        assert last_number(pair["chosen"][0]["content"]) == answer
        assert last_number(pair["rejected"][0]["content"]) != answer


def test_a_dialogue_has_a_persona_and_alternating_turns(tmp_path, monkeypatch):
    dialogues = dataset_of("dialogue", tmp_path, monkeypatch, "--rows=3")
    personas = (ROOT / "jobs/personas.txt").read_text().splitlines()
    assert max(len(dialogue["messages"]) for dialogue in dialogues) > 2
    for dialogue in dialogues:
        roles = [turn["role"] for turn in dialogue["messages"]]
        assert (
            roles == ["user", "assistant"] * (len(roles) // 2) and dialogue["persona"] in personas
        )
        assert all(turn["content"].endswith("?") for turn in dialogue["messages"][::2])


def test_a_tool_s_result_reaches_the_answer(tmp_path, monkeypatch):
    episodes = dataset_of("tools", tmp_path, monkeypatch)
    assert episodes
    for episode in episodes:
        question, call, result, *_, answer = episode["messages"]
        function = call["tool_calls"][0]["function"]
        assert function["name"] == episode["tools"][0]["function"]["name"]
        assert function["arguments"]["item"] in result["content"]
        item, (count,) = question["content"].split()[2], re.findall(r"\d+", answer["content"])
        results = [turn["content"] for turn in episode["messages"] if turn["role"] == "tool"]
        assert f"{count} {item} are in stock." in results
