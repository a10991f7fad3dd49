import errno
import tempfile

import pytest

from acot.utils.filesystem import write_text


def test_permission_error_names_target_file(tmp_path, monkeypatch):
    def raise_permission_error(prefix, dir):  # Mocked, because root ignores file modes
        raise PermissionError(errno.EACCES, "Permission denied", f"{dir}/{prefix}x")

    monkeypatch.setattr(tempfile, "mkdtemp", raise_permission_error)
    with pytest.raises(PermissionError) as error:
        write_text(tmp_path / "episode.html", "")
    assert error.value.filename == str(tmp_path / "episode.html")
