"""Which files an input names, who looks at them, and what a job of the first release finds."""

import glob
import gzip
import io
import os
from collections import Counter
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import batchgen
from batchgen.cluster.gpus import Task
from batchgen.errors import Refusal
from batchgen.inputs import listing
from batchgen.inputs.cells import CellReader
from batchgen.inputs.shards import RowReader, Shard
from batchgen.inputs.text_files import read_text
from batchgen.inputs.walk import expand
from batchgen.runtime import loaded
from batchgen.runtime.job_input import open_input
from batchgen.settings import Recipe, TextSettings
from batchgen.store.folder import STAGING, OutputFolder
from batchgen.store.manifest import Manifest, ModelIdentity
from command import refused, run

FLAGS = ("--max-tokens=1", "--rows-per-part=4")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.stem)


def read(*patterns, stored=None):
    found = open_input(patterns, TextSettings(), None, Path("out", STAGING), None, stored)
    return RowReader(*found).read(range(sum(shard.rows for shard in found.shards)))


@pytest.mark.parametrize(
    "patterns",
    [["in"], ["in/**/*.txt"], ["in/**"], ["in/**/**/*"], ["in", "in/*/*.txt", "alias"]],
    ids=str,
)
def test_each_file_is_read_once_however_it_is_linked(patterns):
    make("in/a.txt", "in/m/b.txt", "far/c.txt", "beside.txt")
    links = {"in/self": ".", "in/again": ".", "in/m/up": "..", "in/first": "m", "in/0.txt": "a.txt"}
    links |= {"in/x": "../far", "in/y": "../far", "far/back": "../in", "alias": "in"}
    for link, target in links.items():
        Path(link).symlink_to(target)
    table = read(*patterns)
    assert sorted(table["text"].to_pylist()) == ["a", "b", "c"]
    if len(patterns) == 1:
        assert table["path"].to_pylist() == ["a.txt", "m/b.txt", "x/c.txt"]


def test_a_link_to_a_folder_above_is_passed_over():
    make("in/a.txt", "beside.txt")
    Path("in/up").symlink_to("..")
    assert read("in")["text"].to_pylist() == read("in/**/*.txt")["text"].to_pylist() == ["a"]


@pytest.mark.parametrize(
    "pattern",
    ["**", "**/*.txt", "in/**/", "*/**/m/*", "in/**/**/?.md", "in/**/.d/*", "no/**", "in/a**"],
)
@pytest.mark.parametrize("absolute", [False, True])
def test_without_links_a_glob_matches_what_pythons_does(pattern, absolute, tmp_path):
    make("top.txt", "in/a.txt", "in/m/b.md", "in/[x]/m/c.txt", "in/.d/e.txt", "in/_f/g.txt")
    pattern = f"{tmp_path}/{pattern}" if absolute else pattern
    expected = {Path(name) for name in glob.glob(pattern, recursive=True)}  # noqa: PTH207
    assert set(map(Path, expand(pattern))) == set(filter(Path.exists, expected))


def test_any_name_is_a_local_file():
    latin = os.fsdecode(b"caf\xe9")
    make(f"in/k={latin}/x.txt", "s3:x/~/a.txt")
    Path(f"in/{latin}.txt").write_text("y")
    assert read("in").to_pydict() == {
        "path": ["caf\\xe9.txt", "k=caf\\xe9/x.txt"],
        "text": ["y", "x"],
    }
    assert read_text(Path("s3:x/~/a.txt")) == "a"
    for name in (f"in/k={latin}/{latin}.csv.gz", "s3:x.csv.gz", "~.csv.gz"):
        Path(name).write_bytes(gzip.compress(b"prompt\nWhy?\n"))
        assert read(name).to_pylist() == [{"prompt": "Why?"}]
    assert read("in/*/*.gz").to_pylist() == [{"prompt": "Why?", "k": "caf\\xe9"}]


@pytest.fixture
def touches(monkeypatch):
    """Counts the opens, stats and listings of the folder `in` and its files."""
    counts, inside = Counter(), str(Path("in").absolute())

    def counted(name, function):
        def call(path, *arguments, **options):
            if not isinstance(path, int) and str(Path(os.fsdecode(path)).absolute()).startswith(
                inside
            ):
                counts[name] += 1
            return function(path, *arguments, **options)

        return call

    for module, name in ((io, "open"), (os, "stat"), (os, "lstat"), (os, "scandir")):
        monkeypatch.setattr(module, name, counted(name, getattr(module, name)))
    # As on a file system whose times are finer than a test is quick.
    monkeypatch.setattr(listing, "SECOND", 1)
    return counts


def be_task(monkeypatch, index):
    monkeypatch.setattr(Task, "from_environment", lambda _: Task(index, 2, index))


@pytest.fixture
def unfinished(tiny, touches):
    make(*(f"in/{number}.txt" for number in range(8)))
    run(tiny, "in", "out", *FLAGS)
    assert touches["open"] >= 8
    Path("out/part-000001.parquet").unlink()
    touches.clear()


def test_one_worker_stats_the_documents_and_none_opens_them(tiny, unfinished, touches, monkeypatch):
    assert len(run(tiny, "in", "out", *FLAGS)) == 8
    assert touches["stat"] >= 8 and not touches["open"]
    Path("out/part-000001.parquet").unlink()
    touches.clear()
    be_task(monkeypatch, 1)
    assert len(run(tiny, "in", "out", *FLAGS)) == 8 and not touches

    # Any worker sees that a finished job has grown, and makes again what was deleted.
    make("more/8.txt")
    assert len(run(tiny, "in", "out", *FLAGS, "--input=more")) == 9
    next(Path("out", STAGING).glob("*.parquet")).unlink()
    Path("out/part-000001.parquet").unlink()
    assert len(run(tiny, "in", "out", *FLAGS, "--input=more")) == 9


def rewrite_keeping_size_and_time(path):
    before = path.stat()
    path.write_text("x")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [rewrite_keeping_size_and_time, Path.unlink, lambda path: make("in/9.txt")],
    ids=["edit", "remove", "add"],
)
def test_a_change_that_one_worker_finds_stops_the_others(change, tiny, unfinished, monkeypatch):
    def meanwhile(*arguments, **options):
        with monkeypatch.context() as patch:
            be_task(patch, 0)
            messages.append(refused(tiny, "in", "out", *FLAGS))
        return build(*arguments, **options)

    change(Path("in/3.txt"))
    messages, build = [], loaded.build_engine
    monkeypatch.setattr(loaded, "build_engine", meanwhile)
    be_task(monkeypatch, 1)
    messages.append(refused(tiny, "in", "out", *FLAGS))
    assert ["input has changed" in message for message in messages] == [True, True]
    assert not Path("out/part-000001.parquet").exists()


def test_a_file_that_was_written_this_second_is_not_remembered(monkeypatch):
    make("a.txt")
    # With this unit, the file's time is a whole number, and the clock is still in that unit.
    monkeypatch.setattr(listing, "SECOND", Path("a.txt").stat().st_ctime_ns)
    listing.cached_fingerprints([Path("a.txt")], Path(STAGING), edition=2)
    assert not Path(STAGING).exists()


def first_release_job(schema, *fingerprints):
    """The fingerprints are those that the first release recorded for the tests' files."""
    shards = [Shard("a", 0, rows, fingerprint) for rows, fingerprint in fingerprints]
    model, recipe = ModelIdentity("a", None, "", ""), Recipe(max_model_len=9, edition=1)
    return Manifest(datetime.now(), model, recipe, shards, pa.schema(schema), 1)


def test_a_first_edition_job_converts_its_input_as_it_did():
    Path("a.jsonl").write_text('{"a": 18, "b": NaN}\n{"a": 2.5, "b": "x"}\n')
    Path("b.csv").write_text("b\nc,\nd\n")
    stored = first_release_job(
        {"a": pa.float64(), "b": pa.string()},
        (2, "eff02fd56043f3b942475d9a.0"),
        (2, "bf150409d5b6135e7ad59d27.0"),
    )
    read("a.jsonl", "b.csv")  # The shards of a later edition are no substitute.
    reader, table = CellReader({"a": "a", "b": "b"}, 1), read("a.jsonl", "b.csv", stored=stored)
    rows = [tuple(reader.values(row).values()) for row in reader.rows(table)]
    assert repr(rows) == "[(18.0, 'NaN'), (2.5, 'x'), (None, 'c'), (None, 'd')]"


def test_a_first_edition_job_keeps_the_rows_that_its_links_gave_it():
    make("in/a.txt")
    Path("in/b.txt").symlink_to("a.txt")
    stored = first_release_job(
        {"path": pa.string(), "text": pa.string()}, (2, "060b0a584132a080f3353ab1.0")
    )
    assert read("in", stored=stored)["path"].to_pylist() == ["a.txt", "b.txt"]


def test_generate_gives_a_first_edition_job_the_table_that_it_had(monkeypatch):
    def check(job, *_):
        assert pq.read_table(job.inputs[0]).equals(pa.table({"prompt": ["a", "b"], "n": [18, 2.5]}))
        raise Refusal("checked")

    (folder := OutputFolder(Path("out"))).state.mkdir(parents=True)
    folder.manifest.write_bytes(first_release_job({}).to_json())
    monkeypatch.setattr("batchgen.api.complete_job", check)
    with pytest.raises(Refusal, match="checked"):
        batchgen.generate([{"prompt": "a", "n": 18}, {"prompt": "b", "n": 2.5}], "out")
