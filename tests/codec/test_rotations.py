"""Wrapping angles, quaternions and rotation vectors are continuous in training and in plans."""

from contextlib import closing
from dataclasses import replace
from math import pi, tau

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import Manifest, read_manifest, write_manifest
from acot.codec.representation import Representation
from acot.config import Config
from acot.data.episode_file import write_episode
from acot.data.frames import FrameFile
from acot.data.motion_validation import MotionValidator
from acot.data.prepare import prepare_training_data
from acot.data.rotation_detection import detect_rotations, fit_rotations
from acot.inference.sampler import ActionArrays
from acot.policies.network_policy import NetworkPolicy
from acot.types import Dimension, Embodiment, Episode

FRAME_COUNT = 60
SQUARE_WAVE = (np.arange(FRAME_COUNT) // 20 % 2)[:, None]


def make_wave(seed, center, amplitude):
    phases = np.random.default_rng(seed).uniform(0, tau, len(center))
    return center + np.multiply(amplitude, np.sin(np.arange(FRAME_COUNT)[:, None] / 8 + phases))


def make_noise(seed, std):
    return np.random.default_rng(seed).normal(0, std, (FRAME_COUNT, 1))


def make_sine_and_cosine(seed):
    angles = make_wave(seed, [pi * seed], 0.3)
    return np.c_[np.sin(angles), np.cos(angles), make_wave(seed, [0, 0], 0.02)]


def wrap_angles(angles, low=-pi, period=tau):
    return (angles - low) % period + low


def make_quaternions(vectors, is_canonical=True):
    angles = np.linalg.norm(vectors, axis=1, keepdims=True)
    quaternions = np.c_[np.cos(angles / 2), np.sin(angles / 2) * vectors / angles]
    return quaternions * np.sign(quaternions[:, :1]) if is_canonical else quaternions


def wrap_vectors(vectors):
    angles = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(angles > pi, vectors * (1 - tau / angles), vectors)


# By name: the kind, the largest true motion in one frame, and the values of an episode
DISCONTINUOUS_SIGNALS = {
    "pi": ("angle", 0.04, lambda seed: wrap_angles(make_wave(seed, [pi], 0.3))),
    "0 to 2 pi": ("angle", 0.04, lambda seed: wrap_angles(make_wave(seed, [0], 0.3), 0)),
    "180": ("angle", 2.6, lambda seed: wrap_angles(make_wave(seed, [180], 20), -180, 360)),
    "0 to 360": ("angle", 1.1, lambda seed: wrap_angles(make_wave(seed, [0], 5).round(), 0, 360)),
    "ticks": ("angle", 26, lambda seed: wrap_angles(make_wave(seed, [0], 200), 0, 4096)),
    "millidegrees": ("angle", 2600, lambda seed: wrap_angles(make_wave(seed, [18e4], 2e4), -18e4, 36e4)),
    "-100 to 100": ("angle", 2.6, lambda seed: wrap_angles(make_wave(seed, [100], 20), -100, 200)),
    "jitter": ("angle", 0.03, lambda seed: wrap_angles(pi - 0.004 + make_noise(seed, 0.003))),
    "held values": ("angle", 0.31, lambda seed: wrap_angles(make_wave(seed, [pi], 0.5)[::5].repeat(5, 0))),
    "full turn": ("angle", 0.21, lambda seed: wrap_angles(seed + np.arange(FRAME_COUNT)[:, None] / 5)),
    "between episodes": ("angle", 0.02, lambda seed: make_wave(seed, [3.04 * (-1) ** seed], 0.1)),
    "Euler": ("angle", 0.02, lambda seed: wrap_angles(make_wave(seed, [pi, 0.02, 0.01], [0.1, 0.01, 0.01]))),
    "quaternion": ("quaternion", 0.03, lambda seed: make_quaternions(make_wave(seed, [pi, 0, 0], 0.2))),
    "one negated episode": (
        "quaternion",
        0.03,
        lambda seed: make_quaternions(make_wave(seed, [1, 1, 0], 0.2)) * (-1 if seed == 3 else 1),
    ),
    "rotation vector": (
        "rotation vector",
        0.05,
        lambda seed: wrap_vectors(make_wave(seed, [2.2, -2.2, 0], 0.2)),
    ),
}
CONTINUOUS_SIGNALS = {
    "hand command of -3 or 3": lambda seed: 6 * SQUARE_WAVE - 3,
    "0 or 4095": lambda seed: 4095 * SQUARE_WAVE,
    "0 or 4095 with noise": lambda seed: (4095 * SQUARE_WAVE + make_noise(seed, 3)).clip(0, 4095),
    "a flag per episode": lambda seed: np.full((FRAME_COUNT, 1), 360 * (seed % 2)),
    "four binary values": lambda seed: np.tile(SQUARE_WAVE - 0.5, 4),
    "a sine and a cosine": make_sine_and_cosine,
    "mirrored joints": lambda seed: make_wave(seed, [2.7 * (-1) ** seed, 0, 0], 0.2),
    "deltas and a gripper": lambda seed: np.c_[make_wave(seed, [0] * 6, 0.01), 2 * SQUARE_WAVE - 1],
    "noise": lambda seed: np.random.default_rng(seed).uniform(-pi, pi, (FRAME_COUNT, 8)),
    "joint with limits at pi": lambda seed: make_wave(seed, [0], pi),
    "degrees": lambda seed: make_wave(seed, [0, 0, 0], [180, 5, 2]),
    "quaternion": lambda seed: make_quaternions(make_wave(seed, [pi, 0, 0], 0.5), is_canonical=False),
}


def make_episodes(make_values):
    trajectories = (make_values(seed).astype(np.float32) for seed in range(6))
    return [
        Episode(str(index), trajectory[:-1], trajectory[1:], [""] * (len(trajectory) - 1))
        for index, trajectory in enumerate(trajectories)
    ]


def make_embodiment(width, kind="position"):
    names = tuple("abcdefgh"[:width])
    actions = (
        Dimension(name, "", kind, index if kind == "position" else None) for index, name in enumerate(names)
    )
    return Embodiment("", names, tuple(actions), ("top",), 10)


def write_episodes(directory, embodiment, episodes):
    directory.mkdir()
    for episode in episodes:
        images = {"top": np.random.default_rng(0).integers(256, size=(len(episode), 4, 4, 3), dtype=np.uint8)}
        episode = replace(episode, instructions=["turn"] * len(episode))
        write_episode(directory / f"episode_{episode.name}.h5", embodiment, episode, images)
    return directory


def fit_representation(directory, episodes, embodiment, relative):
    with closing(FrameFile(embodiment, directory)) as file:
        for episode in episodes:
            file.add(episode)
        return Representation(relative, fit_rotations(file, embodiment, relative))


@pytest.mark.parametrize("is_relative", [False, True])
@pytest.mark.parametrize("name", DISCONTINUOUS_SIGNALS)
def test_representation_keeps_actions_continuous_with_state(tmp_path, name, is_relative):
    kind, max_step, make_values = DISCONTINUOUS_SIGNALS[name]
    episodes = make_episodes(make_values)
    width = episodes[0].state.shape[1]
    relative = {index: index for index in range(width) if is_relative}
    representation = fit_representation(tmp_path, episodes, make_embodiment(width), relative)
    assert [rotation.kind for rotation in representation.rotations.actions] == [kind]
    for episode in episodes:
        state, actions = episode.state[:1], episode.action[None]
        encoded = representation.encode_actions(actions, state)
        start = np.zeros_like(state) if is_relative else representation.encode_state(state)
        assert np.abs(np.diff(encoded[0], axis=0, prepend=start)).max() < max_step
        decoded = representation.decode_actions(encoded, state)
        assert np.abs(np.diff(decoded[0], axis=0, prepend=state)).max() < max_step
        np.testing.assert_allclose(
            representation.rotations.align_actions(decoded, actions), actions, atol=1e-3
        )
        if name != "full turn":
            assert np.abs(np.diff(representation.encode_state(episode.state), axis=0)).max() < max_step


@pytest.mark.parametrize("name", CONTINUOUS_SIGNALS)
def test_detect_rotations_ignores_other_signals(name):
    episodes = [episode.state for episode in make_episodes(CONTINUOUS_SIGNALS[name])]
    embodiment = make_embodiment(episodes[0].shape[1])
    assert detect_rotations(episodes, np.concatenate(episodes), embodiment, "state") == ()


@pytest.mark.parametrize(("name", "expected_count"), [("a", 0), ("ee_roll", 1), ("pose.rx", 1)])
def test_detect_rotations_uses_name_for_two_level_signal(name, expected_count):
    values, embodiment = tau * SQUARE_WAVE - pi, Embodiment("", (name,), (), ())
    assert len(detect_rotations([values], values, embodiment, "state")) == expected_count


def test_representation_unwraps_delta_action_without_state(tmp_path):
    episodes = make_episodes(DISCONTINUOUS_SIGNALS["0 to 2 pi"][2])
    episodes = [replace(episode, action=episode.action - episode.state) for episode in episodes]
    embodiment = Embodiment("", ("state_0",), (Dimension("action_0"),), ())
    representation = fit_representation(tmp_path, episodes, embodiment, {})
    for episode in episodes:
        encoded = representation.encode_actions(episode.action[:, None], episode.state)
        assert np.abs(representation.decode_actions(encoded, episode.state)).max() < 0.04


def test_representation_preserves_range_of_unwrapped_actions(tmp_path):
    episodes = make_episodes(lambda seed: make_wave(seed, [pi], 0.3))
    episodes = [replace(episode, state=wrap_angles(episode.state)) for episode in episodes]
    representation = fit_representation(tmp_path, episodes, make_embodiment(1), {0: 0})
    state, actions = episodes[0].state, episodes[0].action[:, None]
    encoded = representation.encode_actions(actions, state)
    assert np.abs(encoded).max() < 0.04
    np.testing.assert_allclose(representation.decode_actions(encoded, state), actions, atol=1e-5)


def test_fit_rotations_rejects_full_turn_without_continuous_encoding(tmp_path):
    episodes = make_episodes(DISCONTINUOUS_SIGNALS["full turn"][2])
    with pytest.raises(
        acot.AcotError, match=r"action 'a' is an angle that wraps .* List it in data\.relative"
    ):
        fit_representation(tmp_path, episodes, make_embodiment(1, "unknown"), {})
    episodes = [replace(episode, action=np.unwrap(episode.action, axis=0)) for episode in episodes]
    with pytest.raises(acot.AcotError, match=r"Set data\.relative to a list without that action"):
        fit_representation(tmp_path, episodes, make_embodiment(1), {0: 0})


def test_motion_validation_reports_wrap_instead_of_jumps():
    validator = MotionValidator(make_embodiment(1))
    for episode in make_episodes(DISCONTINUOUS_SIGNALS["180"][2]):
        validator.add(episode)
    assert [problem.message.partition(".")[0] for problem in validator.find_problems()] == [
        f"{modality} 'a' is an angle that wraps with period 360" for modality in ("action", "state")
    ]


class MeanSampler:
    """Returns the mean of the training targets."""

    device, precision, flow_steps = "cpu", "float32", 1

    def sample(self, inputs, noise, request_indices, has_reference, action_prefix_mask):
        return ActionArrays(*map(np.zeros_like, noise))


@pytest.mark.parametrize("is_relative", [False, True])
def test_policy_blends_chunks_across_angle_wrap(tmp_path, is_relative):
    episodes = make_episodes(lambda seed: wrap_angles(make_wave(seed, [0], 5), 0, 360))
    data = {"path": write_episodes(tmp_path / "data", make_embodiment(1), episodes), "relative": is_relative}
    codec = prepare_training_data(Config(data=data, model={"image_size": 16})).codec
    assert max(statistics.std[0] for statistics in codec.statistics.values()) < 7
    write_manifest(tmp_path, Manifest(codec=codec), {})
    policy = NetworkPolicy(tmp_path, read_manifest(tmp_path), MeanSampler())
    assert policy.codec == codec

    images = {"top": np.zeros((16, 16, 3), np.uint8)}
    previous = policy.plan(acot.Observation(images, [359.5], "turn"))
    current = policy.plan(acot.Observation(images, [0.5], "turn"), previous=previous, executed=2)
    np.testing.assert_allclose(previous.actions, 360, atol=3)
    np.testing.assert_allclose([current.actions[:10], current.reference[:10]], 0, atol=3)
