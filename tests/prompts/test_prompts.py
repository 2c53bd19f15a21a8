"""Templates, system prompts, long documents and per-row settings."""

import random
import resource
import subprocess

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from batchgen.prompts.documents import split_document, text_tokenizer
from command import ids, refused, run, run_arguments, spawn
from random_models import byte_tokenizer, random_model, save_model
from real_model import NAME


@pytest.fixture
def job(tiny, tmp_path):
    """Runs a new job on the given columns."""

    def run_columns(columns, *flags, command=run, model=tiny):
        source = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        pq.write_table(pa.table(columns), source)
        return command(model, source, source.with_suffix(""), *flags)

    return run_columns


def chat(*turns):
    return [dict(zip(("role", "content"), turn.split(":"), strict=True)) for turn in turns]


def test_a_template_gives_the_prompt_that_it_spells_and_cells_stay_text(job, tmp_path):
    columns = {"text": ["{{ 7 * 7 }} <b>", "owls"], "the level": [3, None]}
    template = 'Level {{ row["the level"] | default(1) }}:\n{{ text }}'
    (tmp_path / "t.jinja").write_bytes(f"{template}\n".replace("\n", "\r\n").encode("utf-8-sig"))
    expected = ids(job({"prompt": ["Level 3:\n{{ 7 * 7 }} <b>", "Level 1:\nowls"]}))
    assert ids(job(columns, "--prompt-template", template)) == expected
    assert ids(job(columns, "--prompt-template", tmp_path / "t.jinja")) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--prompt-template", "Say {{ txet }}"],
            "'txet', and the input has no such column. The nearest is 'text'",
        ),
        (["--prompt-template", "{{ row.txet }}"], "nearest is 'text'"),
        (["--prompt-template", "missing.jinja"], "neither a file's name nor a template"),
        (["--prompt-template", "Say {text}"], "{{ text }}"),
        (["--prompt-template", "a\n{{ text "], "line 2"),
        (["--prompt-template", "{{ text }}", "--prompt-column", "text"], "can't be used together"),
        (["--n", "1000000000"], "--n can be at most 1,000,000"),
        (["--tools-column", "tool"], "--tools-column names 'tool'"),
        (["--seed-column", "sede"], "--seed-column names 'sede'"),
        (["--keep-columns", "text,nope"], "--keep-columns names 'nope'"),
        (["--system-prompt", "Hi", "--no-chat-template"], "needs a model's chat template"),
        (["--chat-template-kwargs", "{a: 1}"], "not valid JSON"),
        (["--chat-template-kwargs", '{"tokenize": true}'], "can't set tokenize"),
    ],
)
def test_bad_settings_are_refused_before_the_model_loads(job, monkeypatch, flags, message):
    monkeypatch.setattr("batchgen.runtime.loaded.load_models", None)
    assert message in job({"text": ["a"]}, *flags, command=refused)


def test_a_template_fails_a_row_rather_than_print_none_or_leave_its_sandbox(job):
    columns = {"a": ["x", "y", " "], "b": ["z", None, None]}
    errors = [row["error"] for row in job(columns, "--prompt-template", "{{ a }} {{ b | upper }}")]
    assert errors[0] is None and "column 'b' is null" in errors[1]
    optional = job(
        columns, "--prompt-template", "Say {{ a }}{% if b is not none %}{{ b }}{% endif %}"
    )
    assert [row["error"] for row in optional] == [None, None, "the prompt is blank"]
    assert "unsafe" in job(columns, "--prompt-template", "{{ a.__class__.__mro__ }}")[0]["error"]


def test_a_system_prompt_goes_to_chats_without_one(job):
    given = [chat("user:Why?"), chat("system:Own", "user:Why?")]
    spelled = [chat("system:Be brief", "user:Why?"), given[1]]
    assert ids(job({"messages": given}, "--system-prompt=Be brief")) == ids(
        job({"messages": spelled})
    )


def test_keyword_arguments_reach_the_chat_template(job, tmp_path):
    model = save_model(tmp_path / "model", random_model())
    (tmp_path / "model/chat_template.jinja").write_text(
        "{{ bos_token }}{{ mood }}{{ messages[0].content }}"
    )
    told = job({"text": ["Why?"]}, '--chat-template-kwargs={"mood": "Glad. "}', model=model)
    assert ids(told) == ids(job({"text": ["Glad. Why?"]}, "--no-chat-template"))


def test_a_final_assistant_turn_is_continued_or_dropped_on_request(job):
    columns = {"messages": [chat("user:Why?", "assistant:Because")]}
    error = job(columns)[0]["error"]
    assert "--continue-final-message" in error and "--drop-final-message" in error
    assert ids(job(columns, "--drop-final-message")) == ids(job({"text": ["Why?"]}))
    spelled = job({"text": ["user:Why?<turn>assistant:Because"]}, "--no-chat-template")
    assert ids(job(columns, "--continue-final-message")) == ids(spelled)


def test_a_long_document_is_cut_between_its_instructions(job):
    texts, template = ["short", "é long text " * 400], "Read: {{ text }} Now answer."
    rows = job({"text": texts}, "--prompt-template", template, "--truncate-documents")
    assert rows[0]["cut_characters"] == 0 and rows[1]["text"] == texts[1]
    assert 256 - 24 - 2 <= rows[1]["prompt_tokens"] <= 256 - 24
    shortened = [texts[0], texts[1][: -rows[1]["cut_characters"]]]
    assert ids(rows) == ids(job({"text": shortened}, "--prompt-template", template))


def test_documents_are_split_into_numbered_pieces(job):
    texts = ["One is here. Two is here.\n\nThree is last.", None, "Short."]
    template = "{{ piece_index }}: {{ text }}"
    rows = job({"id": [7, 8, 9], "text": texts}, "--split-tokens=30", "--prompt-template", template)
    assert [(r["id"], r["piece_index"], r["piece_count"], r["text"]) for r in rows] == [
        (7, 0, 2, "One is here. Two is here.\n\n"),
        (7, 1, 2, "Three is last."),
        (8, 0, 1, None),
        (9, 0, 1, "Short."),
    ]
    assert [row["finish_reason"] == "error" for row in rows] == [False, False, True, False]


@pytest.mark.parametrize("name", ["bytes", NAME])
def test_pieces_add_up_to_the_document_and_keep_to_the_budget(name):
    rng = random.Random(0)
    tokenizer = byte_tokenizer() if name == "bytes" else AutoTokenizer.from_pretrained(name)
    words = ["the", " tide", " rises", ". ", "\n", "\n\n", "世界", "🙂", " " * 40, "x" * 90]
    for _ in range(40):
        text, budget = "".join(rng.choices(words, k=rng.randrange(1, 300))), rng.randrange(4, 200)
        pieces = list(split_document(text_tokenizer(tokenizer, 2), text, budget))
        sizes = [len(tokenizer.encode(piece, add_special_tokens=False)) for piece in pieces]
        assert "".join(pieces) == text and max(sizes) <= budget
        assert len(pieces) <= 1 + 4 * sum(sizes) / budget


def test_rows_give_their_own_limit_temperature_and_seed(job):
    columns = {
        "text": ["Why?"] * 6,
        "limit": [5.0, float("nan"), None, None, None, 0.5],
        "heat": ["0", "", "1", "1", "1", "1"],
        "seed": [None, None, 4, 4, 5, 1],
    }
    flags = ("--max-tokens-column=limit", "--temperature-column=heat", "--seed-column=seed")
    rows = job(columns, *flags, "--ignore-eos")
    greedy, usual = (
        ids(job({"text": ["Why?"] * 2}, "--ignore-eos", f"--temperature={t}")) for t in (0, 1)
    )
    tokens = ids(rows)
    assert tokens[:2] == [greedy[0][:5], usual[1]]
    assert tokens[2] == tokens[3] != tokens[4]
    assert "column 'limit' holds '0.5'" in rows[5]["error"]


@pytest.mark.parametrize(("keep", "names"), [("id", ["id"]), ("", [])])
def test_only_the_named_columns_are_kept(job, keep, names):
    rows = job({"text": ["a", "b"], "id": [1, 2]}, f"--keep-columns={keep}", "--n=2")
    assert len(rows) == 4 and list(rows[0])[: len(names) + 1] == [*names, "row_index"]


@pytest.mark.slow
def test_a_100_mb_cell_is_an_error_row_under_a_4_gb_cap(tiny, tmp_path):
    texts = ["Why?", "word " * 20_000_000, "word " * 1_500_000, "How?"]
    pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet")
    process = spawn(
        *run_arguments(tiny, tmp_path / "in.parquet", tmp_path / "out", "--n=2"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9,) * 2),
        stderr=subprocess.PIPE,
    )
    log = process.communicate()[1].decode()
    assert process.returncode == 0 and "crashed" not in log, log
    errors = pq.read_table(tmp_path / "out", columns=["error"])["error"].to_pylist()[::2]
    assert errors[0] is errors[3] is None
    assert "over 8 MiB" in errors[1] and "over 256 tokens" in errors[2]
