"""The built-in implementations pass the conformance tests. tests/ecosystem has the slow ones."""

import pytest

from acot.conformance import check_backbone, check_dataset_format, check_robot
from acot.data.formats.registry import DATASET_FORMATS, resolve_dataset
from tests.data.builders import write_lerobot
from tests.data.test_formats import LAYOUTS
from tests.robots.conftest import device_clock, so101  # noqa: F401


def test_so101_conforms(so101):  # noqa: F811
    assert "each joint follows its own target" in check_robot(so101.create_profile(), move=True)


def test_tiny_backbone_conforms():
    assert "every parameter receives a gradient" in check_backbone("tiny")


@pytest.mark.parametrize("version", ["v2.1", "v3.0"])
def test_lerobot_reader_conforms(tmp_path, version):
    write_lerobot(tmp_path, version)
    assert "each camera has one image per frame" in check_dataset_format("LeRobot", tmp_path)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_reader_conforms(tmp_path, layout):
    LAYOUTS[layout][0](tmp_path)
    reader = resolve_dataset(tmp_path)[1]
    name = next(name for name in DATASET_FORMATS if DATASET_FORMATS.load(name) is reader)
    assert "each camera has one image per frame" in check_dataset_format(name, tmp_path)
