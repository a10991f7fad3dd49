import os
import tempfile
from pathlib import Path

import pytest

from acot.evaluation.report import reserve_output_directory, write_report


@pytest.mark.parametrize("cause", ["read-only directory", "file", "dangling symlink"])
def test_default_directory_is_temporary_if_runs_is_not_writable(tmp_path, monkeypatch, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if cause == "file":
        Path("runs").touch()
    elif cause == "dangling symlink":
        Path("runs").symlink_to("unmounted/runs")
    else:  # The root user ignores permission bits.
        monkeypatch.setattr(os, "access", lambda path, mode: Path(path).parts[:1] != ("runs",))
    with reserve_output_directory("auto", "data") as directory:
        path = write_report({}, directory)
    assert list(tmp_path.glob("acot-eval-data-*/eval.json")) == [path]
