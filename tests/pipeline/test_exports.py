"""Exports that must look past a pipeline's last stage."""

from pathlib import Path

import datasets

from command import invoke
from pipelines import rows_of, save


def test_an_earlier_stage_s_pieces_are_joined_and_a_lost_one_loses_its_document(job):
    Path("topics.jsonl").write_text('{"topic": "aaa bbb ccc"}\n{"topic": "ddd eee fff"}\n')
    judge = {"name": "ok", "prompt-template": "{{ question }}", "regex": "y", "n": 2}
    job["stages"][1:] = [judge | {"where": "NOT contains(topic, 'eee')"}]
    job |= {"split-tokens": 4, "export": {"form": "text", "assistant": "question"}}
    invoke("run", save(job))
    pieces = [row for row in rows_of("out/question") if row["topic"].strip() < "d"]
    assert len(pieces) == 6
    texts = ["\n\n".join(row["question"] for row in pieces[sample::2]) for sample in (0, 1)]
    assert rows_of("out/dataset/data") == [{"text": text} for text in texts]

    job["stages"][1]["keep-columns"] = "question,question_row_index,question_finish_reason"
    assert "by piece_index" in invoke("plan", save(job | {"output": "new"}), code=2).stderr


def test_a_table_keeps_the_samples_that_the_job_file_s_export_chose(finished):
    finished["export"] = {"user": "topic", "assistant": "question", "best-by": "verdict.score"}
    invoke("run", save(finished))
    invoke("export", "out", "table", "--form=table")
    chosen = [record["messages"][1]["content"] for record in rows_of("out/dataset/data")]
    assert [row["question"] for row in rows_of("table/data")] == chosen and len(chosen) == 6
    stderr = invoke("export", "out", "x", "--where=score > 1", code=2).stderr
    assert "Did you mean verdict.score?" in stderr


def test_a_last_stage_that_only_scores_gives_a_table(finished):
    score = {"name": "fit", "prompt-column": "answer", "prompt-logprobs": True, "max-tokens": 0}
    finished["stages"].append(score)
    finished["export"] = {"user": "question"}
    assert "only scores" in invoke("run", save(finished), code=2).stderr
    invoke("run", save(finished | {"export": {"format": "parquet"}}))
    scores = [row["fit_prompt_logprobs"] for row in rows_of("out/fit")]
    assert [row["fit_prompt_logprobs"] for row in rows_of("out/dataset/data")] == scores


def test_datasets_does_not_serve_an_earlier_export_from_its_cache(finished):
    for answer in ("answer", "topic"):
        invoke("run", save(finished | {"export": {"user": "question", "assistant": answer}}))
        records = datasets.load_dataset("out/dataset", cache_dir="cache")["train"]
        expected = [row[answer] for row in rows_of("out/verdict")]
        assert [record["messages"][1]["content"] for record in records] == expected
