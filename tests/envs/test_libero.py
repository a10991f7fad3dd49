"""Tests of the LIBERO adapter that do not need LIBERO. The others are in tests/simulators."""

import os
import pickle
import sys

import numpy as np
import pytest
import torch

from acot.compatibility.signature import Signature
from acot.envs.libero import LiberoSuite, install
from acot.envs.libero.env import EMBODIMENT
from acot.envs.libero.geometry import convert_to_axis_angle
from acot.envs.libero.suite import DEFAULT_MAX_STEPS, get_step_limit
from acot.errors import AcotError
from acot.evaluation.compatibility import validate_suite_compatibility
from tests.data.layouts import open_with_config, write_libero


@pytest.fixture
def fake_package(tmp_path, monkeypatch):
    """A fake `libero` package. Like the real one, it prompts for input if it finds no config file."""
    directory = tmp_path / "libero/libero"
    (directory / "benchmark").mkdir(parents=True)
    (directory / "utils.py").touch()
    (directory / "__init__.py").write_text(
        "import os\nos.path.exists(os.environ['LIBERO_CONFIG_PATH'] + '/config.yaml') or input()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MUJOCO_GL", "disable")
    monkeypatch.setattr(install.metadata, "version", lambda name: "3.3.7")
    yield directory
    install.import_libero.cache_clear()
    for name in ("libero", "libero.libero", "libero.libero.utils"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("version", ["3.4.0", "3.9.0", "3.17.0", "4.2.0"])
def test_libero_suite_rejects_unsupported_mujoco(fake_package, monkeypatch, version):
    monkeypatch.setattr(install.metadata, "version", {"mujoco": version}.get)
    with pytest.raises(AcotError, match=f'MuJoCo {version}: .* pip install "mujoco>=3.3,<3.4"'):
        LiberoSuite("libero_10")


def test_libero_suite_rejects_libero_plus_package(fake_package):
    (fake_package / "benchmark/task_classification.json").touch()
    with pytest.raises(AcotError, match=r"is LIBERO-Plus.*--python"):
        LiberoSuite("libero_10")
    assert "LIBERO_CONFIG_PATH" not in os.environ


def test_libero_suite_names_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "libero", None)
    with pytest.raises(AcotError, match=r'pip install ".\[libero\]"'):
        LiberoSuite("libero_goal")


def test_find_assets_uses_hub_unless_variable_is_set(tmp_path, monkeypatch):
    def download_snapshot(repository, repo_type, **options):
        if (repository, repo_type) != ("lerobot/libero-assets", "dataset") or not any(tmp_path.iterdir()):
            raise OSError("offline")
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.delenv(install.ASSETS_VARIABLE, raising=False)
    with pytest.raises(AcotError, match=r"(?s)offline.*Or set ACOT_LIBERO_ASSETS"):
        install.find_assets()
    for name in install.ASSET_DIRECTORIES:
        (tmp_path / name).mkdir()
    assert install.find_assets() == tmp_path
    monkeypatch.setenv(install.ASSETS_VARIABLE, str(tmp_path / "scenes"))
    with pytest.raises(AcotError, match=r"ACOT_LIBERO_ASSETS=.*scenes is missing articulated_objects"):
        install.find_assets()


def test_load_initial_states_does_not_execute_pickled_code(tmp_path):
    class UnsafePickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(UnsafePickle(), tmp_path / "task.pruned_init")
    with pytest.raises(pickle.UnpicklingError):
        install.load_initial_states(tmp_path / "task.pruned_init")
    assert not (tmp_path / "ran").exists()


def test_authors_step_limits_are_tripled_up_to_horizon():
    assert [get_step_limit(suite, "usual") for suite in DEFAULT_MAX_STEPS] == [220, 280, 300, 520]
    assert [get_step_limit(suite, "authors") for suite in DEFAULT_MAX_STEPS] == [660, 840, 900, 990]


def test_convert_to_axis_angle_is_continuous_at_pi():
    rng = np.random.default_rng(0)
    for angle, axis in zip(rng.uniform(0.1, 6.2, 50), rng.normal(size=(50, 3)), strict=True):
        axis /= np.linalg.norm(axis)
        quaternion = np.append(np.sin(angle / 2) * axis, np.cos(angle / 2))
        np.testing.assert_allclose(convert_to_axis_angle(quaternion), angle * axis, atol=1e-9)
    assert not convert_to_axis_angle(np.array([0, 0, 0, 1 + 1e-12])).any()


def test_libero_dataset_is_compatible_with_suite(tmp_path):
    embodiment = open_with_config(write_libero(tmp_path)).embodiment
    cameras = validate_suite_compatibility(Signature(embodiment), "libero_10", LiberoSuite.embodiment)
    assert cameras == {"agentview_rgb": "image", "eye_in_hand_rgb": "wrist_image"}
    assert (embodiment.state_names, embodiment.actions) == (EMBODIMENT.state_names, EMBODIMENT.actions)
