import math
import sys

import pytest

from acot.backbones import BACKBONES
from acot.cameras.camera import CAMERAS
from acot.data.convert import WRITERS
from acot.data.formats.registry import DATASET_FORMATS
from acot.envs.registry import SUITES
from acot.errors import ConfigError
from acot.registry import Registry, add_plugin, list_added_plugins
from acot.robots.profile import ROBOTS


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Install an external package whose entry points are `{group: "name = target"}`."""

    def install_package(entry_points):
        (tmp_path / "acot_plugin.py").write_text("value = 42")
        metadata = tmp_path / "acot_plugin-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: acot-plugin\nVersion: 1.0\n")
        sections = (f"[{group}]\n{line}\n" for group, line in entry_points.items())
        (metadata / "entry_points.txt").write_text("".join(sections))
        monkeypatch.syspath_prepend(tmp_path)
        clear_registry_caches()

    yield install_package
    clear_registry_caches()
    sys.modules.pop("acot_plugin", None)


def clear_registry_caches():
    for registry in (BACKBONES, CAMERAS, DATASET_FORMATS, ROBOTS, SUITES, WRITERS):
        vars(registry).pop("_targets", None)


def create_registry():
    return Registry("robot", "acot.robots", {"circle": "math:pi"})


def test_registry_imports_plugin_on_first_use(install_plugin):
    install_plugin({"acot.robots": "ur5 = acot_plugin:value", "acot.cameras": "zed = acot_plugin:value"})
    registry = create_registry()
    assert list(registry) == ["circle", "ur5"]
    assert registry.get_target("ur5") == "acot_plugin:value"
    assert "acot_plugin" not in sys.modules
    assert registry.load("ur5") == 42


def test_registry_rejects_only_the_duplicate_names(install_plugin):
    install_plugin({"acot.robots": "circle = math:e\nur5 = math:e\nur5 = math:tau\nur10 = math : tau [can]"})
    registry = create_registry()
    with pytest.raises(ConfigError, match=r"'ur5' is registered more than once .* acot-plugin as math:tau"):
        registry.load("ur5")
    assert (registry.load("circle"), registry.load("ur10")) == (math.pi, math.tau)
    assert "by acot as math:pi and by acot-plugin as math:e" in registry.get_status("circle").error


def test_registry_loads_target_from_working_directory(write_module):
    write_module("lab_arm", "class Arms:\n    left = 7")
    write_module("colorsys", "raise AssertionError('shadows the standard library')")
    assert create_registry().load("lab_arm:Arms.left") == 7
    assert callable(create_registry().load("colorsys:rgb_to_hsv"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "the module lab_arm is neither installed nor in the working directory"),
        (
            "\nimport absent_sdk",
            r"No module named 'absent_sdk', in the plugin lab_arm \(.*lab_arm.py, line 2\)",
        ),
        ("def broken(", r"SyntaxError: .*lab_arm.py, line 1"),
        ("raise SystemExit('no license')", "SystemExit: no license"),
        ("", "has no attribute 'Arm'"),
        ("Arm = 3", "must be a subclass of acot.robots.base.Profile, got 3"),
        (
            "from acot.robots.base import Profile as Arm",
            "must define get_policy_units, get_travel, open_driver",
        ),
    ],
)
def test_load_names_broken_plugin(write_module, source, message):
    if source is not None:
        write_module("lab_arm", source)
    with pytest.raises(ConfigError, match=f"The robot 'lab_arm:Arm' .*{message}"):
        ROBOTS.load("lab_arm:Arm")


@pytest.mark.parametrize(
    "target", ["math", "lab_arm.py", "math:pi,os:sep", "__main__:Reader", "absent:Reader"]
)
def test_add_plugin_rejects_invalid_target(target):
    with pytest.raises(ConfigError, match=target):
        add_plugin(target)
    assert list_added_plugins() == []


def test_registry_suggests_nearest_name():
    with pytest.raises(ConfigError, match=r"Unknown robot 'circel'\. Did you mean 'circle'\?"):
        create_registry().load("circel")
