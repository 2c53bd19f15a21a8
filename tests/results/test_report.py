"""`report`."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from command import invoke, run
from fake_job import FakeJob

MARKUP = '</pre><script>document.title="run"</script><img src=x onerror=alert(1)> &amp;'


@pytest.fixture
def job(tiny, tmp_path):
    def run_columns(columns, *flags):
        pq.write_table(pa.table(columns), tmp_path / "in.parquet")
        return run(tiny, tmp_path / "in.parquet", tmp_path / "out", *flags)

    return run_columns


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert not {"src", "href"} & dict(attributes).keys()

    def handle_data(self, text):
        self.texts += filter(None, [text.strip()])


@pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="needs Chromium")
def test_in_a_browser_the_report_has_its_figures_and_completions_stay_text(job, tmp_path):
    columns = {"text": [MARKUP, "b", "c", None], "limit": [99, 99, 5, 5]}
    flags = ("--choice", MARKUP, "--max-tokens-column=limit", "--num-speculative-tokens=4")
    job(columns, *flags, "--system-prompt", MARKUP[:40])
    invoke("report", tmp_path / "out", "--output", tmp_path / "page.html")
    command = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]
    command += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    command += ["--no-sandbox"] * (os.getuid() == 0) + [f"--user-data-dir={tmp_path / 'browser'}"]
    command += ["--dump-dom", (tmp_path / "page.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
    assert page.texts[0] == "out: batchgen report" and not {"script", "img"} & set(page.tags)
    assert page.texts.count(MARKUP) == 3 and page.tags.count("svg") == 7
    shares = [
        page.texts[page.texts.index(n) + 1]
        for n in ("Errors", "Cut at the limit", "Loops", "Duplicates")
    ]
    assert shares == ["25.0%", "25.0%", "0.0%", "25.0%"]


def test_the_report_finds_loops_that_ran_to_the_limit(tmp_path):
    job = FakeJob(tmp_path, rows=4, max_tokens=245)
    job.work(
        model=lambda key, tokens: 70 if tokens[7] == ord("0") else 1 + hash(tuple(tokens)) % 90
    )
    invoke("report", job.folder.root, "--output", tmp_path / "page.html")
    texts = Page((tmp_path / "page.html").read_text()).texts
    assert texts[texts.index("Loops") + 1] == "25.0%"
    invoke("report", job.folder.root, "--output", job.folder.root / "page.html", code=2)
