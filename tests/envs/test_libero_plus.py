"""Tests of the LIBERO-Plus adapter that do not need LIBERO-Plus. The others are in tests/simulators."""

import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from acot.envs.libero import LiberoSuite
from acot.envs.libero_plus import LiberoPlusSuite, assets, noise
from acot.envs.libero_plus.suite import get_bddl_filename, parse_noise_level
from acot.errors import AcotError

PROBLEM = """(define (problem LIBERO_{scene})
  (:language Pick the milk - and put it down)
  (:fixtures
    floor - floor
  )
  (:objects
    milk_1 milk_2 - milk
    {object_type}_1 - {object_type}
  )
  (:obj_of_interest milk_1)
)"""


@pytest.mark.parametrize(
    ("task", "file", "level"),
    [
        ("open_it_table_12", "open_it_table_12.bddl", 0),
        ("open_it_moved_level2_sample3", "open_it_moved_level2_sample3.bddl", 0),
        ("open_it_language_7_view_0_0_100_0_0_initstate_0", "open_it_language_7.bddl", 0),
        ("open_it_view_0_0_100_0_0_initstate_0_noise_41", "open_it.bddl", 41),
    ],
)
def test_task_name_encodes_bddl_file_and_noise_level(task, file, level):
    assert (get_bddl_filename(task), parse_noise_level(task)) == (file, level)


@pytest.mark.parametrize(
    ("level", "function_name", "severity"),
    [
        (1, "motion_blur", 1),
        (10, "motion_blur", 10),
        (11, "gaussian_blur", 1),
        (30, "zoom_blur", 10),
        (35, "fog", 5),
        (50, "glass_blur", 10),
    ],
)
def test_add_noise_selects_function_and_restores_numpy(level, function_name, severity):
    def apply_noise(image, severity):
        legacy_numpy = wrapper.np
        return (
            np.array(image, legacy_numpy.float_) + legacy_numpy.fromstring(bytes([severity]), np.uint8) + 0.9
        )

    wrapper, rng_state = (
        SimpleNamespace(np=np, **{function_name: apply_noise}),
        np.random.get_state()[1].copy(),
    )
    noisy = noise.add_noise(wrapper, np.zeros((2, 2, 3), np.uint8), level, [0])
    assert (noisy.dtype, np.unique(noisy).tolist()) == (np.uint8, [severity])
    assert wrapper.np is np
    assert (np.random.get_state()[1] == rng_state).all()


@pytest.mark.parametrize("radius", [1, 3, 5])
def test_batched_randint_matches_unbatched_sequence(monkeypatch, radius):
    monkeypatch.setattr(noise, "RANDINT_BATCH_SIZE", 7)
    batched_rng = noise.BatchedRandomState([radius, 2])
    reference_rng = np.random.RandomState(np.random.SeedSequence([radius, 2]).generate_state(4))
    for _ in range(50):
        assert (
            batched_rng.randint(-radius, radius, size=(2,))
            == reference_rng.randint(-radius, radius, size=(2,)).tolist()
        )


@pytest.fixture
def assets_directory(monkeypatch, tmp_path):
    """Fake registries of LIBERO-Plus's scenes and objects. Only the default scene and milk have files."""

    class FakeDomain:
        def __init__(self, *_, **kwargs):
            raise AssertionError("The simulation was loaded.")

    def make_problem_class(file, floor):
        styles = {"floor_style": floor, "wall_style": "plaster"}
        return lambda bddl_path, **kwargs: FakeDomain(
            bddl_path, scene_xml=file, scene_properties=styles, **kwargs
        )

    scenes = {
        "libero_default": make_problem_class("default.xml", "gray"),
        "libero_light": make_problem_class("lights/3.xml", "gray"),
        "libero_marble": make_problem_class("default.xml", "marble"),
    }
    modules = {
        "bddl_base_domain": {"BDDLBaseDomain": FakeDomain, "TASK_MAPPING": scenes},
        "arenas.style": {"get_texture_filename": lambda surface, style: f"{style}_{surface}.png"},
        "objects": {
            "get_object_fn": lambda object_type: lambda name: (tmp_path / f"{object_type}.xml").read_text()
        },
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, f"libero.libero.envs.{name}", SimpleNamespace(**contents))
    (tmp_path / "textures").mkdir()
    (tmp_path / "unreadable.xml").mkdir()
    for file in ("default.xml", "milk.xml", "textures/gray_floor.png", "textures/plaster_wall.png"):
        (tmp_path / file).touch()
    yield tmp_path
    assets._has_object.cache_clear()


@pytest.mark.parametrize(
    ("scene", "object_type", "missing_asset"),
    [
        ("Default", "milk", ""),
        ("Default", "unreadable", ""),
        ("Light", "milk", "scenes"),
        ("Marble", "milk", "textures"),
        ("Default", "can__1", "objects"),
    ],
)
def test_describe_missing_assets_detects_scenes_textures_and_objects(
    assets_directory, scene, object_type, missing_asset
):
    (bddl_path := assets_directory / "task.bddl").write_text(
        PROBLEM.format(scene=scene, object_type=object_type)
    )
    assert assets.parse_problem(bddl_path.read_text()) == (f"libero_{scene.lower()}", ["milk", object_type])
    reason = assets.describe_missing_assets(bddl_path, assets_directory)
    assert (missing_asset in reason and "assets.zip" in reason) if missing_asset else reason == ""
    assert str(assets_directory) not in reason


def test_suites_reject_wrong_libero_package(monkeypatch, tmp_path):
    monkeypatch.setattr("acot.envs.libero.install.find_package_directory", lambda: None)
    with pytest.raises(AcotError, match=r"has no `libero` package.*--python"):
        LiberoPlusSuite("libero_plus", "usual")
    monkeypatch.setattr("acot.envs.libero.install.find_package_directory", lambda: tmp_path)
    with pytest.raises(AcotError, match=r"is the original LIBERO.*--python"):
        LiberoPlusSuite("libero_plus", "usual")

    (tmp_path / "benchmark").mkdir()
    (tmp_path / "benchmark/task_classification.json").touch()
    with pytest.raises(AcotError, match=r"assets are missing from .*\. Unzip assets\.zip"):
        LiberoPlusSuite("libero_plus", "usual")
    (package := ModuleType("libero.libero")).__file__ = str(tmp_path / "__init__.py")
    monkeypatch.setattr("acot.envs.libero.install.import_libero", lambda: package)
    with pytest.raises(AcotError, match=r"is LIBERO-Plus.*--python"):
        LiberoSuite("libero_object", "usual")
