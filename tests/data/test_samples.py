"""Compares third-party sample datasets with expected values that were computed without acot."""

import json

import numpy as np
import pytest
import tomli

from acot.config import DataConfig
from acot.data.dataset import NO_CAMERA_ERROR, open_dataset
from acot.errors import AcotError
from tests.data.builders import read_episodes, read_valid_episodes

DROID, REACHY = "lerobot_v30_droid_real", "lerobot_v30_reachy_video_missing"
BRIDGE, ISAAC = "rlds_bridge_real", "robomimic_isaaclab_stack"
CR5 = ("lerobot_v21_cr5_real", "lerobot_v30_cr5_converted")
OTHER_LEROBOT_SAMPLES = (
    "lerobot_v20_gr1_sim",
    "lerobot_v21_images_converted",
    "lerobot_v21_images_synthetic",
    "lerobot_v30_synthetic",
)


def read_expected(samples, name):
    return json.loads((samples / "expected.json").read_text(encoding="utf-8"))[name]


def assert_totals(source, episodes, expected):
    embodiment = source.embodiment
    actual = {"format": source.format, "episodes": len(episodes), "frames": sum(map(len, episodes))}
    actual |= {"fps": embodiment.fps, "state_dim": embodiment.state_dim, "action_dim": embodiment.action_dim}
    assert actual == {key: expected[key] for key in actual}
    assert source.columns == {"state": expected["state_keys"], "action": expected["action_keys"]}
    assert embodiment.cameras == tuple(expected["cameras"])


def assert_rows(episode, expected_episode):
    assert episode.instructions == [expected_episode["instruction"] or ""] * expected_episode["frames"]
    np.testing.assert_allclose(episode.state[0], expected_episode["first_state"], rtol=1e-6)
    np.testing.assert_allclose(episode.action[0], expected_episode["first_action"], rtol=1e-6)
    np.testing.assert_allclose(episode.action[-1], expected_episode["last_action"], rtol=1e-6)


@pytest.mark.parametrize("name", [*CR5, DROID, REACHY, *OTHER_LEROBOT_SAMPLES])
def test_lerobot_sample_matches_expected_values(samples, name):
    expected = read_expected(samples, name)
    columns = DataConfig(state=expected["state_keys"], action=expected["action_keys"])
    source = open_dataset(samples / name, columns if name == DROID else None)
    episodes, problems = read_episodes(source)
    embodiment, messages = source.embodiment, "\n".join(map(str, problems))

    assert_totals(source, episodes, expected)
    assert any(problem.severity == "error" for problem in problems) == (name == REACHY)
    assert all(f"'{camera}' is declared" in messages for camera in expected["cameras_declared_but_missing"])
    assert ("declares" in messages) == (expected["frames"] != expected["frames_claimed_by_info_json"])
    assert ("blank" in messages) == (name == DROID)
    if constant := [embodiment.action_names[index] for index in expected["constant_action_dims"]]:
        assert f"constant in the action: {', '.join(constant)}." in messages.splitlines()

    for index, (episode, expected_episode) in enumerate(zip(episodes, expected["per_episode"], strict=True)):
        assert_rows(episode, expected_episode)
        for camera, size in expected["cameras"].items():
            frames = enumerate(source.iter_frames(index, camera))
            boundary_images = [image for frame, image in frames if frame in (0, len(episode) - 1)]
            for image, key in zip(
                boundary_images, ("first_frame_mean_rgb", "last_frame_mean_rgb"), strict=True
            ):
                assert image.shape == (size["height"], size["width"], 3)
                np.testing.assert_allclose(image.mean(axis=(0, 1)), expected_episode[key][camera], atol=1)


@pytest.mark.parametrize("subdirectory", ["", "bridge_dataset", "bridge_dataset/1.0.0"])
def test_rlds_sample_matches_expected_values(samples, subdirectory):
    expected, source = read_expected(samples, BRIDGE), open_dataset(samples / BRIDGE / subdirectory)
    episodes, problems = read_valid_episodes(source)
    assert_totals(source, episodes, expected)
    assert "only the split 'train' is read. Skipped: val." in map(str, problems)
    for index, (episode, expected_episode) in enumerate(zip(episodes, expected["per_episode"], strict=True)):
        assert source.episode_metadata[index].episode_id == expected_episode["episode"]
        assert_rows(episode, expected_episode)
        for camera, mean in expected_episode["first_frame_mean_rgb"].items():
            images = np.array(list(source.iter_frames(index, camera)))
            assert images.shape == (expected_episode["frames"], 64, 64, 3)
            np.testing.assert_allclose(images[0].mean(axis=(0, 1)), mean, atol=1)


def test_isaac_lab_sample_matches_expected_values(samples):
    expected, source = read_expected(samples, ISAAC), open_dataset(samples / ISAAC)
    episodes, problems = read_episodes(source)
    assert_totals(source, episodes, expected)
    assert [problem for problem in problems if problem.severity == "error"] == [NO_CAMERA_ERROR]
    assert f"({expected['frames_claimed_by_total_attr']} for {expected['frames']})" in problems[0].message
    for metadata, episode, expected_episode in zip(
        source.episode_metadata, episodes, expected["per_episode"], strict=True
    ):
        assert (metadata.name, metadata.success) == (expected_episode["episode"], expected_episode["success"])
        assert_rows(episode, expected_episode)


def test_lerobot_sample_is_equal_across_versions(samples):
    old, new = (open_dataset(samples / name) for name in CR5)
    assert old.embodiment == new.embodiment
    (camera,) = old.embodiment.cameras
    for index in range(len(old)):
        assert old.read_episode(index).fingerprint == new.read_episode(index).fingerprint
        pairs = zip(old.iter_frames(index, camera), new.iter_frames(index, camera), strict=True)
        assert all(np.array_equal(*pair) for pair in pairs)


def test_suggested_config_resolves_ambiguous_columns(samples):
    with pytest.raises(AcotError, match=r"the columns of .* are ambiguous") as exc_info:
        read_valid_episodes(open_dataset(samples / DROID))
    settings = DataConfig(**tomli.loads(str(exc_info.value).split("\n", 2)[2])["data"])
    assert open_dataset(samples / DROID, settings).embodiment.action_dim == 2


def test_validation_rejects_sample_without_video(samples):
    with pytest.raises(AcotError, match=r"file-000\.mp4 is missing"):
        read_valid_episodes(open_dataset(samples / REACHY))
