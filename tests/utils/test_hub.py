"""hf:// datasets, through the real huggingface_hub client and a fake Hub on the loopback interface."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import unquote, urlsplit

import pytest

from tests.conftest import snapshot_files
from tests.data.builders import write_acot_dataset, write_lerobot


def compute_sha1(content):
    return hashlib.sha1(content).hexdigest()


class FakeHubHandler(BaseHTTPRequestHandler):
    """Serves the dataset me/arm from `server.root`, which has one directory per revision."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        match = re.fullmatch(r"(?:/api)?/datasets/me/arm/(revision|tree|resolve)/([^/]+)/?(.*)", path)
        for directory in self.server.root.iterdir() if match else ():
            files = {
                file.relative_to(directory).as_posix(): data
                for file, data in snapshot_files(directory).items()
            }
            commit = compute_sha1(repr(sorted(files.items())).encode())
            if match[2] in (directory.name, commit):
                return self.serve_repository(match[1], match[3], commit, files)
        return self.send_body(404, b"{}", {"X-Error-Code": "RevisionNotFound" if match else "RepoNotFound"})

    do_HEAD = do_GET

    def serve_repository(self, endpoint, name, commit, files):
        if endpoint == "resolve":
            self.server.fetched_files += [name] * (self.command == "GET")
            return self.send_body(
                200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{compute_sha1(files[name])}"'}
            )
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": compute_sha1(data)}
            for name, data in files.items()
        ]
        info = {"id": "me/arm", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.send_body(200, json.dumps(tree if endpoint == "tree" else info).encode(), {})

    def send_body(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        """Suppress the request log."""


@pytest.fixture
def hub(tmp_path):
    """The client reads HF_ENDPOINT on import, so `hub.run_cli` runs each command in a new process."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), FakeHubHandler)
    server.root, server.fetched_files = tmp_path / "hub", []
    environment = {
        name: value for name, value in os.environ.items() if not re.match("HF_|.*_proxy", name, re.I)
    }
    environment |= {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_ETAG_TIMEOUT": "1500000000",  # Overflows poll(), unless acot limits it.
    }
    environment |= {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_DISABLE_TELEMETRY": "1"}
    server.run_cli = lambda *arguments: subprocess.run(
        [sys.executable, "-m", "acot_cli", *arguments],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_hub_dataset_downloads_once_and_works_offline(hub, tmp_path):
    files = snapshot_files(write_lerobot(hub.root / "main", "v3.0"))
    (tmp_path / "c.toml").write_text('[data]\npath = "hf://me/arm"\nexclude = [1]')
    result = json.loads(hub.run_cli("data", "prepare", "c.toml", "--json").stdout)
    assert result["training_frames"] + result["held_out_frames"] == 9
    result = json.loads(hub.run_cli("data", "inspect", "hf://me/arm", "--config", "c.toml", "--json").stdout)
    assert (result["path"], result["episodes"], result["problems"]) == ("hf://me/arm", 2, [])
    assert len(hub.fetched_files) == len(files)
    hub.shutdown()
    hub.server_close()
    offline = hub.run_cli("data", "prepare", "c.toml")
    assert (offline.returncode, "Caching images" in offline.stderr) == (0, False)


def test_hub_downloads_only_requested_revision_and_path(hub):
    write_acot_dataset(hub.root / "main", 1)
    for task, count in (("任务 a", 2), ("b", 3)):
        write_acot_dataset(hub.root / "v2" / task, count)
    result = hub.run_cli(
        "data", "convert", "hf://datasets/me/arm@v2/任务 a", "copy", "--to", "lerobot", "--json"
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["episodes"] == 2
    assert sorted(hub.fetched_files) == ["任务 a/episode_00000.h5", "任务 a/episode_00001.h5"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf://me/absent", "hf auth login"),
        ("hf://me/arm@v9", "cannot download"),
        ("hf://me/arm/absent", "no such file or directory"),
        ("hf://arm", "expected hf://owner/name"),
    ],
)
def test_hub_reports_invalid_uri_without_traceback(hub, name, cause):
    write_acot_dataset(hub.root / "main", 1)
    result = hub.run_cli("data", "inspect", name)
    assert (result.returncode, result.stdout, "Traceback" in result.stderr) == (1, "", False)
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("error", "cause"),
    [(Exception("peer closed\nconnection"), "peer closed connection"), (OSError(), "OSError")],
)
def test_hub_translates_client_errors(cli, monkeypatch, error, cause):
    monkeypatch.setattr("huggingface_hub.snapshot_download", Mock(side_effect=error))
    result = cli("data", "inspect", "hf://me/arm")
    assert result.code == 1
    assert result.err.startswith(f"Error: hf://me/arm: cannot download it: {cause}\n")
