"""Host resources: cgroup limits, worker counts and rendering libraries."""

import os
from types import SimpleNamespace

import psutil
import pytest
import torch

from acot import AcotError
from acot.bench.hardware import validate_available_memory
from acot.envs import graphics, worker_limits
from acot.envs.metaworld import MetaWorldSuite
from acot.training.memory import get_available_memory, get_total_memory
from acot.utils import cgroups
from acot.utils.process_pool import configure_openmp

GB, CPU = 2**30, torch.device("cpu")


@pytest.fixture
def mock_container(tmp_path, monkeypatch):
    """Fake cgroup files on a host with 128 CPUs and 1,000 GB, of which this process uses 1 GB."""

    def write_groups(groups, files):
        for name, content in (files | ({"cgroup": groups} if groups else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    monkeypatch.setattr(cgroups, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("acot.utils.process_pool._count_schedulable_cpus", lambda: 128)
    monkeypatch.setattr(
        psutil, "virtual_memory", lambda: SimpleNamespace(available=1000 * GB, total=1000 * GB)
    )
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=GB))
    return write_groups


@pytest.mark.parametrize(
    ("groups", "files", "expected_count"),
    [
        (None, {}, 16),
        ("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, 16),
        ("0::/", {"memory.max": 8 * GB}, 2),
        ("0::/", {"memory.max": GB}, 1),
        ("0::/", {"memory.max": 20 * GB, "memory.stat": f"anon {9 * GB}\nfile {9 * GB}\nshmem {GB}"}, 3),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": 20 * GB, "memory/memory.stat": f"total_rss {13 * GB}"},
            2,
        ),
        ("0::/", {"cpu.max": "350000 100000"}, 4),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 17 * GB}, 5),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 11 * GB}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_worker_count_respects_cgroup_limits(mock_container, groups, files, expected_count):
    mock_container(groups, files)
    assert worker_limits.compute_max_workers(3 * GB) == expected_count


def test_memory_checks_respect_cgroup_limit(mock_container, monkeypatch):
    mock_container("0::/", {"memory.max": 9 * GB})
    assert (get_total_memory(CPU), get_available_memory(CPU)) == (9 * GB, 8 * GB)
    validate_available_memory(8 * GB, CPU, "")
    with pytest.raises(AcotError, match=r"has 8\.6 GB free"):
        validate_available_memory(8 * GB + 1, CPU, "")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert get_available_memory(CPU) == 5 * GB // 4


@pytest.mark.parametrize(
    ("quota", "environment", "expected"),
    [
        ("max", {}, {"OMP_WAIT_POLICY": "PASSIVE", "GOMP_SPINCOUNT": "1000"}),
        ("250000", {"GOMP_SPINCOUNT": "0"}, {"OMP_WAIT_POLICY": "PASSIVE", "OMP_NUM_THREADS": "3"}),
        ("250000", {"OMP_WAIT_POLICY": "ACTIVE", "OMP_NUM_THREADS": "8"}, {}),
    ],
)
def test_configure_openmp_preserves_environment_overrides(
    mock_container, monkeypatch, quota, environment, expected
):
    mock_container("0::/", {"cpu.max": f"{quota} 100000"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", actual := dict(environment))
        configure_openmp()
    assert actual == environment | expected


@pytest.fixture
def mock_headless_host(monkeypatch):
    def configure_host(setting, libraries):
        monkeypatch.setattr(graphics, "sys", SimpleNamespace(platform="linux"))
        monkeypatch.setattr(graphics, "find_library", libraries.split().count)
        monkeypatch.setenv("MUJOCO_GL", setting)
        for name in ("DISPLAY", "WAYLAND_DISPLAY"):
            monkeypatch.delenv(name, raising=False)

    return configure_host


@pytest.mark.parametrize(
    ("setting", "libraries", "message"),
    [
        ("", "EGL GL", "libOSMesa. .* install libosmesa6$"),
        ("egl", "OSMesa", "libEGL. .* install libegl1 libopengl0$"),
        ("egl", "EGL", "libOpenGL. .* install libopengl0$"),
        ("glfw", "OSMesa", "unset MUJOCO_GL"),
    ],
)
def test_renderer_selection_reports_missing_library(mock_headless_host, setting, libraries, message):
    mock_headless_host(setting, libraries)
    with pytest.raises(AcotError, match=message):
        graphics.select_renderer()


@pytest.mark.parametrize(
    ("setting", "libraries", "expected"), [("", "OSMesa", "osmesa"), ("EGL", "EGL GL", "egl")]
)
def test_renderer_selection_sets_mujoco_gl(mock_headless_host, setting, libraries, expected):
    mock_headless_host(setting, libraries)
    assert graphics.select_renderer() == os.environ["MUJOCO_GL"] == expected


def test_metaworld_rejects_alternative_step_limits():
    with pytest.raises(AcotError, match="--step-limits must be 'usual'"):
        MetaWorldSuite("metaworld_mt10", "authors")
