"""`export --push-to-hub`, against a mock of the Hub's API on loopback."""

import base64
import io
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow.parquet as pq
import pytest

from command import spawn
from written_jobs import write_job

TOKEN, API = "hf_dummy", "/api/datasets/me/data"


class Hub(ThreadingHTTPServer):
    """Has one repository, me/data. `private` is None until that exists."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.takes_commits = None, {}, True

    def answer(self, path, body):
        if path == "/api/repos/create":
            asked, exists = json.loads(body), self.private is not None
            assert (asked["type"], asked["name"]) == ("dataset", "data")
            if not exists:
                self.private = asked.get("private") or asked.get("visibility") == "private"
            return 409 if exists else 200, {"url": f"{self.url}/datasets/me/data"}
        if path == "/api/validate-yaml":
            return 200, {}
        if path in (API, f"{API}/revision/main"):
            return 200, {"id": "me/data", "private": self.private, "sha": "0" * 40}
        if path == f"{API}/tree/main":
            return 200, [{"type": "file", "path": p, "size": 1, "oid": "0"} for p in self.files]
        if path == f"{API}/preupload/main":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return 200, {"files": [{"path": f["path"], **mode} for f in json.loads(body)["files"]]}
        if path == f"{API}/commit/main" and self.takes_commits:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
                elif line["key"] == "deletedFile":
                    del self.files[line["value"]["path"]]
            return 200, {"commitUrl": f"{self.url}/datasets/me/data/commit/1", "commitOid": "1"}
        return 403, {"error": "Not allowed"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, answer = 401, {"error": "Invalid token"}
        if self.headers.get("Authorization") == f"Bearer {TOKEN}":
            code, answer = self.server.answer(self.path.partition("?")[0], body)
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def push(hub, tmp_path):
    """Runs in a new process, since huggingface_hub reads its environment when it is imported."""
    write_job(tmp_path / "out", {"q": ["a", "b"]}, ["x", "y"], prompt_column="q")
    environment = {name: os.environ.get(name, "") for name in ("PATH", "PYTHONPATH")}
    environment |= {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}

    def run(*flags, code=0):
        arguments = ("export", tmp_path / "out", tmp_path / "dataset", "--push-to-hub=me/data")
        process = spawn(*arguments, *flags, env=environment, stderr=subprocess.PIPE, text=True)
        log = process.communicate()[1]
        assert process.returncode == code and "Traceback" not in log and TOKEN not in log, log
        return log

    return run


def test_a_push_is_private_and_one_that_failed_is_repeated_without_exporting(hub, push, tmp_path):
    hub.takes_commits = False
    assert "only pushes" in push(code=1) and hub.private and not hub.files
    (tmp_path / "dataset/README.md").write_text("Edited")
    (tmp_path / "dataset/notes.txt").write_text("Not for the Hub")
    assert "holds other files" in push("--where=q = 'a'", code=2)

    hub.takes_commits, hub.files = True, {"data/train-00007.parquet": b"old", "LICENSE": b"kept"}
    push()
    assert hub.files.keys() == {"README.md", "LICENSE", "data/train-00000.parquet"}
    assert hub.files["README.md"] == b"Edited"
    records = pq.read_table(io.BytesIO(hub.files["data/train-00000.parquet"]))["messages"]
    assert [[turn["content"] for turn in chat] for chat in records.to_pylist()] == [
        ["a", "x"],
        ["b", "y"],
    ]


def test_a_public_repository_gets_data_only_with_public(hub, push):
    push("--public")
    assert hub.private is False and len(hub.files) == 2
    hub.files.clear()
    assert "exists and is public" in push(code=2) and not hub.files
