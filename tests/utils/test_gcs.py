"""GCS downloads, from a fake server on the loopback interface."""

import os

import pytest

from acot.errors import AcotError
from acot.utils.filesystem import get_cache_directory
from acot.utils.gcs import download_directory, download_file
from tests.interop.conftest import storage  # noqa: F401

LARGE_CONTENT = os.urandom(3_000_000)
FILES = {
    "params/d/big": LARGE_CONTENT,
    "params/a b#1": b"odd",
    "params/empty": b"",
    "x.json": b"{}",
    "train_state/0": b"no",
}


@pytest.fixture
def bucket(storage):  # noqa: F811
    storage.objects = {f"assets/run/{name}": content for name, content in FILES.items()}
    storage.objects |= {"assets/run/params/": b"", "assets/run_2/x.json": b"another"}
    return storage


def download_contents(patterns=("params/*", "*.json"), **options):
    directory = download_directory("gs://assets/run", patterns, **options)
    return {
        file.relative_to(directory).as_posix(): file.read_bytes()
        for file in directory.rglob("*")
        if file.is_file()
    }


def test_download_fetches_matching_files_once(bucket):
    reports = []
    assert download_contents(["*.json"]) == {"x.json": b"{}"}
    contents = download_contents(progress=lambda *report: reports.append(report[1:3]))
    expected = {name: content for name, content in FILES.items() if name != "train_state/0"}
    assert contents == expected == download_contents()
    assert len(bucket.downloads) == 3
    assert reports[-1] == (3, 3) and (1, 3) in reports


def test_download_resumes_after_interruption(bucket):
    bucket.remaining_bytes = 1_000_003
    with pytest.raises(AcotError, match=r"gs://assets/run: cannot download it: .* resumes"):
        download_contents()
    assert "params/d/big" not in download_contents(["*.txt"])
    bucket.remaining_bytes, bucket.max_response_bytes, bucket.downloads = 2**40, 400_000, []
    assert download_contents()["params/d/big"] == LARGE_CONTENT
    assert [offset for key, offset in bucket.downloads if key.endswith("big")] == [
        *range(1_000_000, 3_000_000, 400_000)
    ]


def test_download_restarts_without_range_support(bucket):
    bucket.remaining_bytes = 1000
    with pytest.raises(AcotError):
        download_contents()
    bucket.remaining_bytes, bucket.supports_ranges = 2**40, False
    assert download_contents()["params/d/big"] == LARGE_CONTENT


@pytest.mark.parametrize("corrupt", [lambda content: content[::-1], lambda content: content + b"more"])
def test_download_deletes_corrupt_file(bucket, corrupt):
    bucket.corrupt_content = corrupt
    with pytest.raises(AcotError, match=r"x\.json has the wrong size or checksum"):
        download_contents(["*.json"])
    bucket.corrupt_content = bytes
    assert download_contents(["*.json"]) == {"x.json": b"{}"}


def test_download_syncs_changes_and_works_offline(bucket):
    download_contents()
    bucket.objects["assets/run/x.json"] = b"[]"
    del bucket.objects["assets/run/params/d/big"]
    changed = download_contents()
    assert changed == {"x.json": b"[]", "params/a b#1": b"odd", "params/empty": b""}
    bucket.status = 503
    assert download_contents() == changed
    with pytest.raises(AcotError, match="cannot download it"):
        download_contents(["*"])


def test_download_ignores_path_outside_cache(bucket):
    bucket.objects["assets/run/../../up.json"] = b"{}"
    assert download_contents(["*.json"]) == {"x.json": b"{}"}
    assert not list(get_cache_directory().rglob("up.json"))


@pytest.mark.parametrize(
    ("download", "status", "cause"),
    [
        (lambda: download_directory("gs://assets/walk", ["*"]), 200, "no such directory"),
        (lambda: download_directory("gs://assets", ["*"]), 200, "expected gs://bucket/path"),
        (lambda: download_directory("gs://assets/run", ["*"]), 403, "not public"),
        (lambda: download_file("gs://assets/run/y.json"), 200, "does not exist"),
    ],
)
def test_download_error_states_cause(bucket, download, status, cause):
    bucket.status = status
    with pytest.raises(AcotError, match=cause):
        download()
