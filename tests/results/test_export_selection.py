"""What `export` keeps, and how it builds records from columns."""

import json
from itertools import count
from typing import TypedDict

import datasets
import msgspec
import pyarrow as pa
import pytest
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer

from batchgen.errors import Refusal
from batchgen.pipeline.folder import (
    SOURCE,
    Outline,
    PipelineFolder,
    StageOutline,
    source_record,
    write_record,
)
from batchgen.results.export import check_export
from batchgen.rollouts.llm import Message
from batchgen.settings import Recipe
from batchgen.settings.export import ExportSettings
from batchgen.store.manifest import require_manifest
from command import invoke
from written_jobs import write_job

SCORE = json.dumps({"type": "object", "properties": {"score": {"type": "integer"}}})
ASK = {"prompt_column": "q"}
JUDGE = {"prompt_template": "Judge {{ answer }}", "json_schema": SCORE, "parse_json": True}
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": None}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def said(records, column="messages"):
    return [[turn["content"] for turn in record[column]] for record in records]


def rollout(kind):
    return {"rollout": "f", "result_schema": json.dumps(msgspec.json.schema(kind))}


class Exporter:
    def __init__(self, folder):
        self.folder, self._numbers = folder, count()

    def __call__(self, *flags):
        """The records as they are in JSONL. `left_out` is what the command then says."""
        shown = self._run("--format=jsonl", *flags).stdout
        self.left_out = shown.partition("Left out: ")[2].strip(".\n")
        lines = (self.last / "data/train-00000.jsonl").read_text().splitlines()
        return list(map(json.loads, lines))

    def dataset(self, *flags):
        self._run(*flags)
        return datasets.load_dataset(str(self.last), cache_dir=self.folder / "cache")["train"]

    def refusal(self, *flags):
        message = self._run(*flags, code=2).stderr
        assert not self.last.exists()
        return message

    def _run(self, *flags, code=0):
        self.last = self.folder / f"dataset{next(self._numbers)}"
        return invoke("export", self.folder / "out", self.last, *flags, code=code)


@pytest.fixture
def export(tmp_path):
    return Exporter(tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_where_sees_only_usable_samples_and_the_card_says_what_it_kept(export, out):
    inputs = {"q": list("abcde"), "view": pa.array(list("vwxyz"), pa.string_view())}
    write_job(out, inputs, ["7", "2", ("1 and", "length"), (None, "error"), "9"], **ASK)
    where = "completion::INT > 5 AND\nview != '```'"
    records = export("--where", where, "--keep-columns=view")
    assert said(records) == [["a", "7"], ["e", "9"]] and [r["view"] for r in records] == ["v", "z"]
    assert export.left_out == "not matching --where 1, truncated 1, errors 1"
    card = (export.last / "README.md").read_text()
    assert "\n\n    completion::INT > 5 AND\n    view != '```'\n\n" in card
    assert "TRY_CAST" in export.refusal("--where", where, "--keep-truncated")
    assert "not matching --where 3" in export.refusal("--where=false")


def test_the_best_sample_is_the_first_with_the_highest_value_that_is_not_null(export, out):
    samples = ["1", "3.0", "3", "nan", "x", "-5", ("9", "length"), "x", "y", "2", " ", "2.5"]
    write_job(out, {"q": list("abcd")}, samples, **ASK)
    records = export("--best-by=TRY_CAST(completion AS DOUBLE)")
    assert said(records) == [["a", "3.0"], ["b", "-5"], ["d", "2.5"]]
    assert export.left_out == "not the best 3, without a score 4, truncated 1, empty 1"
    shortest = export("--best-by=(TRY_CAST(completion AS DOUBLE), -len(completion))", "--form=text")
    assert [record["text"] for record in shortest] == ["3", "-5", "2.5"]


def test_groups_may_span_parts_but_must_be_adjacent(export, out):
    inputs = {"q": list("abcde"), "topic": ["z", "z", "z", None, "y"], "mixed": [1, 2, 1, 2, 1]}
    write_job(out, inputs, ["x", "xx", "xxx", "xxxx", "x"], **ASK)
    records = export("--best-by=len(completion)", "--group-by=topic")
    assert said(records) == [["c", "xxx"], ["e", "x"]] and "without a group 1" in export.left_out
    assert "are apart" in export.refusal("--best-by=len(completion)", "--group-by=mixed")


@pytest.fixture
def judged(tmp_path, out):
    """Three answers to each question, and a stage that scores each."""
    answers = ["<think>Hm</think>a2", "a5", "a1", "b3", "b3'", ("b", "length"), "c", "c", "c2"]
    first = {"output_column": "answer", "reasoning_tags": ("<think>", "</think>"), **ASK}
    table = write_job(tmp_path / "answer", {"q": list("ABC")}, answers, **first)
    scores = [json.dumps({"score": score}) for score in (2, 5, 1, 3, 3, 5, 4, 1, 2)]
    write_job(out, table, scores, output_column="verdict", **JUDGE)
    return "--user=q", "--assistant=answer"


def test_a_later_stage_ranks_the_samples_of_the_stage_that_answered(export, judged):
    records = export(*judged, "--best-by=verdict.score", "--system=verdict.score")
    assert said(records) == [["5", "A", "a5"], ["3", "B", "b3"], ["4", "C", "c"]]
    assert export.left_out == "not the best 5, truncated 1"
    [record] = export(*judged, "--where=answer = 'a2'")
    assert record == {"messages": [user("A"), assistant("a2", reasoning_content="Hm")]}
    assert said(export("--where=answer = 'a2'")) == [["Judge a2", '{"score": 2}']]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_trl_prefers_the_best_answer_to_the_worst_that_differs(export, judged, tiny, kind):
    flags = (*judged, "--form=preference", "--best-by=verdict.score")
    export(*flags)
    assert export.left_out == "neither best nor worst 2, truncated 1, tied 2"
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    config = DPOConfig(export.folder / "trained", use_cpu=True, bf16=False, report_to="none")
    dataset = export.dataset(*flags, "--format", kind)
    trainer = DPOTrainer(str(tiny), args=config, train_dataset=dataset, processing_class=tokenizer)
    texts = [
        [tokenizer.decode(row[f"{part}_ids"]) for part in ("prompt", "chosen", "rejected")]
        for row in trainer.train_dataset
    ]
    assert [answers for _, *answers in texts] == [["a5<turn>", "a1<turn>"], ["c<turn>", "c2<turn>"]]
    assert "A" in texts[0][0] and "C" in texts[1][0]


def test_a_pipeline_is_exported_as_its_job_file_says_with_every_stage_in_the_card(export, out):
    folder, names = PipelineFolder(out), ("answer", "verdict")
    first = {"output_column": "answer", "chat_template_kwargs": '{"mood": 1}', **ASK}
    table = write_job(out / "answer", {"q": ["A"]}, ["a", "b"], **first)
    write_job(
        out / "verdict", table, ['{"score": 1}', '{"score": 2}'], output_column="verdict", **JUDGE
    )
    write_record(out / "verdict" / SOURCE, source_record(require_manifest(folder.stage("answer"))))
    saved = {"user": "q", "assistant": "answer", "where": "verdict.score = 2"}
    folder.write(Outline([StageOutline(n, n, [], None, 1, 1) for n in names], saved, "", None))
    assert export() == [
        {"messages": [user("A"), assistant("b")], "chat_template_kwargs": {"mood": 1}}
    ]
    card = (export.last / "README.md").read_text()
    assert all(f'"model": "{name}"' in card for name in names) and "ignore_eos" not in card
    assert export("--form=text", "--where=true") == [{"text": "a"}, {"text": "b"}]


def test_an_input_column_is_never_taken_for_the_samples_own(export, out):
    inputs = {name: [name] for name in ("q", "completion_text", "reasoning", "tool_calls")}
    write_job(out, inputs, ["a"], **ASK)
    assert export() == [{"messages": [user("q"), assistant("a")]}]


def test_each_sample_has_its_own_prompt_and_only_equal_prompts_pair(export, out):
    template = {"prompt_template": "{{ q }}{{ sample_index % 2 }}"}
    samples = ["xxx", "x", "xx", "yyy", "y", "yyy"]
    write_job(out, {"q": list("ab")}, samples, derived_columns=("sample_index",), **template)
    assert [chat[0] for chat in said(export("--keep-duplicates"))] == [
        "a0",
        "a1",
        "a0",
        "b0",
        "b1",
        "b0",
    ]
    [pair] = export("--form=preference", "--best-by=len(completion)")
    assert pair == {
        "prompt": [user("a0")],
        "chosen": [assistant("xxx")],
        "rejected": [assistant("xx")],
    }
    assert export.left_out == "neither best nor worst 1, different prompts 3"


def test_pieces_are_joined_for_each_variant(export, out):
    inputs = {
        "q": list("aabbcc"),
        "piece_index": [0, 0, 1, 1, 0, 0],
        "piece_count": [2] * 4 + [1] * 2,
    }
    variants = json.dumps({"short": "S {{ q }}", "long": "L {{ q }}"})
    write_job(out, inputs, list("sSlLtT"), split_tokens=9, prompt_variants=variants)
    assert [record["text"] for record in export("--form=text")] == ["s\n\nl", "S\n\nL", "t", "T"]
    assert [chat[0] for chat in said(export())[:3]] == ["S a", "L a", "S b"]


def test_near_duplicates_are_found_in_the_answers_and_not_in_a_shared_prompt(export, out):
    words = [f"w{number}" for number in range(300)]
    text, nearly = " ".join(words), " ".join([*words, "indeed"])
    write_job(out, {"q": [text, text, "c", "d"]}, ["Yes", "No", text, nearly], **ASK)
    assert [chat[1] for chat in said(export("--near-duplicates=0.8"))] == ["Yes", "No", text]
    assert export.left_out == "near-duplicates 1"
    records = export("--near-duplicates=0.8", "--near-duplicates-in=q")
    assert [chat[1] for chat in said(records)] == ["Yes", text, nearly]


def test_a_completions_calls_go_into_its_turn(export, out, tmp_path):
    inputs = {"q": ["a", "b"], "tools": [json.dumps([TOOL])] * 2}
    samples = [f"So<tool_call>{json.dumps(CALL['function'])}</tool_call>", "None needed"]
    job = {"tools_column": "tools", "tool_calls": True, **ASK}
    table = write_job(tmp_path / "call", inputs, samples, [TOOL], output_column="call", **job)
    write_job(out, table, samples, [TOOL], **job)
    for flags in ((), ("--user=q", "--assistant=call", "--tools=tools")):
        called, plain = export.dataset(*flags)
        [call] = called["messages"][1]["tool_calls"]
        assert call["function"] == CALL["function"] and called["tools"] == [TOOL]
        assert said([called, plain]) == [["a", "So"], ["b", "None needed"]]
    assert len(export("--user=q", "--assistant=call")) == 1 and "no --tools 1" in export.left_out


class Dialogue(TypedDict):
    messages: list[Message]
    tools: list[dict]


@pytest.mark.parametrize("name", [None, "talk"])
def test_a_rollouts_chat_is_exported_with_its_calls_and_tools(export, out, name):
    plain = [user("a"), assistant("b")]
    called = [user("c"), assistant("", tool_calls=[CALL]), {"role": "tool", "content": "1"}]
    results = [
        {"messages": plain, "tools": []},
        (None, "dropped"),
        {"messages": called, "tools": [TOOL]},
        {"messages": [user("d")], "tools": []},
        {"messages": [], "tools": []},
    ]
    write_job(out, {"q": list("abcde")}, results, output_column=name, **rollout(Dialogue))
    assert export() == [{"messages": plain, "tools": None}, results[2]]
    assert export.left_out == "dropped 1, unanswered 1, empty 1"
    for kind in ("parquet", "jsonl"):
        record = export.dataset("--format", kind)[1]
        assert record["messages"][1]["tool_calls"] == [CALL] and record["tools"] == [TOOL]


class Pair(TypedDict):
    prompt: str
    chosen: str
    rejected: list[Message]


class Solved(TypedDict):
    solution: str
    steps: list[dict]


def test_a_rollouts_pair_is_exported_as_it_is(export, out):
    results = [
        {"prompt": "p", "chosen": text, "rejected": [assistant("no")]} for text in ("a", "no")
    ]
    write_job(out, {"q": list("ab")}, results, **rollout(Pair))
    expected = {"prompt": [user("p")], "chosen": [assistant("a")], "rejected": [assistant("no")]}
    assert export() == [expected] and export.left_out == "equal answers 1"
    assert said(export("--form=messages")) == [["p", "a"], ["p", "no"]]


@pytest.mark.parametrize(
    ("kind", "result", "flags"),
    [(list[Message], [user("a"), assistant("b")], ()), (str, "b", ("--user=q",))],
)
def test_a_rollout_may_return_a_chat_or_a_text(export, out, kind, result, flags):
    write_job(out, {"q": ["a"]}, [result], **rollout(kind))
    assert export(*flags) == [{"messages": [user("a"), assistant("b")]}]


def test_any_other_result_is_a_table_or_gives_its_fields_to_a_chat(export, out):
    results = [
        {"solution": "s", "steps": [{"k": 1}]},
        (None, "dropped"),
        {"solution": "s", "steps": []},
    ]
    write_job(out, {"prompt": list("abc")}, results, output_column="solve", **rollout(Solved))
    for kind in ("parquet", "jsonl"):
        table = export.dataset("--format", kind)
        assert list(table["solve"]) == results[::2] and list(table["prompt"]) == ["a", "c"]
        assert "solve_row_index" in table.column_names and "solve_seconds" not in table.column_names
    assert export("--keep-columns=prompt") == [{"prompt": "a"}, {"prompt": "c"}]
    assert said(export("--user=prompt", "--assistant=solve.solution")) == [["a", "s"], ["c", "s"]]


def test_an_answer_follows_a_chat_from_a_column_or_is_paired_with_another(export, out):
    chat = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "old"}]
    write_job(out, {"q": ["?"] * 2, "chat": [json.dumps(chat), "text"]}, ["new", "b"], **ASK)
    assert said(export("--messages=chat")) == [["a", "old"]] and export.left_out == "unreadable 1"
    assert said(export("--messages=chat", "--assistant=completion")) == [["a", "new"]]
    assert said(export("--rejected=q"), "rejected") == [["?"], ["?"]]


@pytest.mark.parametrize(
    ("job", "settings", "message"),
    [
        (JUDGE, {"where": "completion.scor > 3"}, "The nearest is score"),
        (JUDGE, {"assistant": "completion.scor"}, "The nearest is score"),
        (JUDGE, {"user": "qq", "assistant": "answer"}, "The nearest is q;"),
        (JUDGE, {"user": "q", "assistant": "answer.text"}, "--parse-json"),
        (JUDGE, {"assistant": "answer"}, "with --user"),
        (JUDGE, {"keep_columns": "anwser"}, "The nearest is answer"),
        (JUDGE, {"best_by": "completion.score"}, "one sample a row"),
        (JUDGE, {"best_by": "answer", "group_by": "q"}, "TRY_CAST"),
        (JUDGE, {"form": "preference"}, "needs --best-by"),
        (JUDGE, {"form": "table", "user": "q"}, "no use for --user"),
        (JUDGE, {"messages": "q", "user": "q"}, "Use one"),
        (JUDGE, {"messages": "seconds"}, "not chats"),
        (JUDGE, {"group_by": "q"}, "needs --best-by"),
        (JUDGE, {"public": True}, "needs --push-to-hub"),
        (JUDGE, {"push_to_hub": "a/b/c"}, "me/my-data"),
        (JUDGE, {"near_duplicates": 80}, "range"),
        (rollout(str), {}, "--user, or use --form text"),
        (rollout(Solved), {"form": "messages"}, "with --assistant"),
        (rollout(Solved), {"user": "q"}, "solution, steps"),
    ],
)
def test_what_no_output_could_meet_is_refused_before_the_job_runs(job, settings, message):
    schema = pa.schema({"q": pa.string(), "answer": pa.string()})
    with pytest.raises(Refusal, match=message):
        check_export(schema, Recipe(max_model_len=64, edition=2, **job), ExportSettings(**settings))
