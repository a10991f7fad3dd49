import subprocess
import sys
from importlib import import_module

import pytest

import acot
from acot.utils.subprocesses import kill_child, start_child

CHILD_SOURCE = """
def print_arguments(*arguments):
    import sys, acot
    print(ascii(arguments), sys.argv[1:], acot.__file__)
"""


@pytest.fixture
def child_function(tmp_path, monkeypatch):
    """A function in a module that is importable only through this process's `sys.path`."""
    (tmp_path / "acot_child.py").write_text(CHILD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("acot_child").print_arguments
    del sys.modules["acot_child"]


def test_start_child_passes_arguments_and_import_path(child_function):
    arguments = ("it's {a} 演示\n", 3)
    with start_child(child_function, *arguments, stdout=subprocess.PIPE) as child:
        assert child.stdout.read().decode() == f"{arguments!a} [] {acot.__file__}\n"


def test_start_child_without_inherited_path_ignores_working_directory(child_function, tmp_path):
    with start_child(
        child_function, inherit_import_path=False, cwd=tmp_path, stderr=subprocess.PIPE
    ) as child:
        assert b"No module named 'acot_child'" in child.stderr.read()


def test_kill_child_kills_process_group(child_function):
    preamble = "import time; os.fork() or print('forked'); time.sleep(600)"
    with start_child(
        child_function, preamble=preamble, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        assert child.stdout.readline() == b"forked\n"
        kill_child(child, include_group=True)
        assert child.communicate(timeout=60)[0] == b""  # The grandchild also holds the pipe.
