"""Tests against the real LIBERO-Plus, run by ACOT_LIBERO_PLUS_PYTHON. They need only LIBERO's assets."""

import json
import os
import subprocess
from pathlib import Path

import pytest

PYTHON = os.environ.get("ACOT_LIBERO_PLUS_PYTHON", "")
pytestmark = pytest.mark.skipif(not PYTHON, reason="ACOT_LIBERO_PLUS_PYTHON is not set")


@pytest.fixture(scope="module")
def results():
    test_path = Path(__file__)
    command = [PYTHON, test_path.with_name("libero_plus_worker.py")]
    variables = {"PYTHONPATH": str(test_path.parents[2])}
    stdout = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
    return json.loads(stdout.splitlines()[-1])


def test_categories_have_published_sizes_and_order(results):
    assert [(name.split()[0], count) for name, count in results["categories"].items()] == [
        ("Camera", 1599),
        ("Robot", 1550),
        ("Language", 1537),
        ("Light", 1142),
        ("Background", 1076),
        ("Sensor", 1601),
        ("Objects", 1525),
    ]


def test_instruction_has_suffix_except_in_language_category(results):
    assert results["instructions"] == [
        "pick up the milk and place it in the basket view 0 0 100 0 0 initstate 78",
        "grasp the dairy liquid container and deposit it in the woven carrier",
    ]


def test_perturbed_tasks_match_upstream_states_and_pixels(results):
    assert results["rollout_errors"] == [[0, 0, 0]] * 3


def test_sensor_noise_matches_upstream_pixels(results):
    assert [upstream_difference for upstream_difference, _ in results["noise"]] == [0] * 6
    assert min(clean_difference for _, clean_difference in results["noise"]) > 256 * 256


def test_sensor_noise_affects_front_camera_and_depends_on_scene_and_step(results):
    assert results["is_noise_free"] == {"image": False, "wrist_image": True}
    assert results["is_front_image_equal"] == [True, False, False]
