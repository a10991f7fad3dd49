import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest

import acot


@pytest.fixture(scope="module")
def dataset(demonstrations):
    return acot.open_dataset(str(demonstrations))


def test_episode_equals_stored_arrays(dataset):
    episode = dataset[np.int64(-1)]
    with h5py.File(dataset.list_files(len(dataset) - 1)[0]) as file:
        np.testing.assert_array_equal(episode.state, file["observations/qpos"])
        np.testing.assert_array_equal(episode.action, file["action"])
    assert (len(dataset), episode.success) == (24, True)
    assert episode.instruction.startswith("pick the") and episode.name in repr(episode)
    assert episode.images["wrist"].shape == (len(episode), 64, 64, 3)
    for index, observation in enumerate(episode.iter_observations()):
        np.testing.assert_array_equal(observation.images["wrist"], episode.images["wrist"][index])
        np.testing.assert_array_equal(observation.state, episode.state[index])
    assert index == len(episode) - 1
    assert pickle.loads(pickle.dumps(episode)).fingerprint == episode.fingerprint  # As in a DataLoader


def test_slices_match_list_slices(dataset):
    rng, fingerprints = np.random.default_rng(0), [episode.fingerprint for episode in dataset]
    for _ in range(10):
        key = slice(*rng.integers(-30, 30, 2), rng.choice([-5, -2, 3, 4]))
        assert [episode.fingerprint for episode in dataset[key][1:]] == fingerprints[key][1:]
    assert len(dataset) == len(set(fingerprints)) == 24


def test_open_dataset_applies_each_form_of_config(dataset, tmp_path):
    settings = {"cameras": {"top": "front"}, "rotate": 180}
    (tmp_path / "config.toml").write_text('[data]\ncameras = { top = "front" }\nrotate = 180')
    expected = next(dataset[0].images.iter_frames("front"))[::-1, ::-1]
    for config in (settings, {"data": settings}, acot.Config(data=settings), tmp_path / "config.toml"):
        images = next(acot.open_dataset(dataset.path, config)[0].iter_observations()).images
        np.testing.assert_equal(images, {"top": expected})


def test_lookup_errors_are_also_built_in_errors(dataset):
    with pytest.raises(IndexError, match="24 is out of range for 24 episodes") as index_error:
        dataset[24]
    with pytest.raises(
        KeyError, match=r"^The episode has no camera 'fornt'. Did you mean 'front'"
    ) as key_error:
        dataset[0].images["fornt"]
    assert isinstance(index_error.value, acot.DatasetError) and isinstance(key_error.value, acot.DatasetError)
    with pytest.raises(acot.DatasetError, match="must be an integer or a slice of integers, got 'state'"):
        dataset["state"]


def test_images_reject_episode_that_exceeds_memory(dataset, monkeypatch):
    monkeypatch.setattr("acot.data.dataset_episode.get_available_host_memory", lambda: 100_000)
    with pytest.raises(acot.DatasetError, match="iter_frames"):
        dataset[0].images["front"]


def test_images_reject_unknown_color_order(dataset):
    subset = dataset[:1]
    subset.episode_metadata = [replace(subset.episode_metadata[0], color_order=None)]
    with pytest.raises(acot.DatasetError, match="color_order"):
        subset[0].images["front"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "path must be a string or a path, got None"),
        (("",), "path must name a file or directory"),
        (("x" * 300,), "File name too long"),
        ((".", {"camera": ["front"]}), "Did you mean 'data.cameras'"),
        ((".", 3), "config must be a path"),
    ],
)
def test_open_dataset_rejects_invalid_arguments(arguments, message):
    with pytest.raises(acot.AcotError, match=message):
        acot.open_dataset(*arguments)
