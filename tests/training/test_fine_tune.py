"""Settings, statistics and weights that fine-tuning inherits from an acot checkpoint."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch

import acot
from acot.checkpoints.manifest import Manifest, find_checkpoint, read_manifest, write_manifest
from acot.checkpoints.tensor_io import open_policy_weights
from acot.config import DatasetConfig
from acot.data.dataset import open_dataset
from acot.data.episode_file import write_episode
from acot.data.sketches import CANDIDATE_COUNT, SketchIndex, build_sketches, hash_windows
from acot.data.split import _select_held_out
from acot.evaluation.dataset import open_evaluation_dataset
from acot.evaluation.open_loop import compute_open_loop_metrics
from acot.training.trainer import train
from acot.types import Episode, Plan
from tests.training.runs import write_config
from tests.training.small_runs import EMBODIMENT, JOINT_NAMES, build_config, build_setup, write_dataset

pytestmark = pytest.mark.usefixtures("disable_plots")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), range(6))


@pytest.fixture(scope="module")
def parent(data, tmp_path_factory):
    """Every setting that a fine-tune must inherit differs from its default."""
    settings = {"relative": ["elbow"], "normalization": "quantile", "bounded": False, "held_out": 0.3}
    model = {"action_horizon": 4, "reference_stride": 3, "flow_steps": 3, "predicts": "rows"}
    config = build_config(data, tmp_path_factory.mktemp("parent"), settings, model, new_weights_std=0.3)
    return train(config).checkpoint


def compute_plan(checkpoint):
    rng = np.random.default_rng(0)
    images = {camera: rng.integers(256, size=(8, 8, 3), dtype=np.uint8) for camera in EMBODIMENT.cameras}
    plan = acot.load(checkpoint, device="cpu").plan(
        acot.Observation(images, np.array([0.1, 1, -0.4]), "wave")
    )
    return np.concatenate([plan.actions, plan.reference])


@pytest.mark.parametrize("seed", range(3))
def test_fine_tune_with_near_zero_learning_rate_reproduces_parent_plans(parent, tmp_path, seed):
    rng = np.random.default_rng(seed)
    data = write_dataset(tmp_path / "data", rng.choice(12, 3, replace=False), instruction="ask and wave")
    settings = {
        "cameras": ["wrist", "front"],
        "state_dims": rng.permutation(JOINT_NAMES).tolist(),
        "action_dims": rng.permutation(3).tolist(),
    }
    options = [{}, {"optimizer": "soap", "ema_decay": 0}, {"lora": ["head"], "lora_rank": 2}][seed]
    config = build_config(data, tmp_path / "run", settings, start=parent, learning_rate=1e-9, **options)
    checkpoint = train(config).checkpoint
    assert read_manifest(checkpoint).codec.statistics == read_manifest(parent).codec.statistics
    np.testing.assert_allclose(compute_plan(checkpoint), compute_plan(parent), atol=1e-5)
    assert json.loads((tmp_path / "run/settings.json").read_text())["data"]["relative"] == ["elbow"]
    open_evaluation_dataset(data, read_manifest(checkpoint), write_config(config, tmp_path / "config.toml"))


def test_reordered_data_gives_parent_samples(data, parent, tmp_path):
    settings = {
        "cameras": ["wrist", "front"],
        "state_dims": [2, 0, 1],
        "state_names": ["wrist", "base", "elbow"],
    }
    expected, actual = (
        build_setup(build_config(data, tmp_path, data_settings, start=parent)).data.load_batch(np.arange(3))
        for data_settings in ({}, settings)
    )
    np.testing.assert_equal(tuple(actual), tuple(expected))


def test_subset_of_cameras_and_dimensions_keeps_their_weights(data, parent, tmp_path):
    settings = {"cameras": ["wrist"], "state_dims": ["wrist", "base"], "action_dims": ["wrist", "elbow"]}
    actual = build_setup(build_config(data, tmp_path, settings, start=parent)).weight_source.build_weights()
    source = {
        name: tensor.read() for name, tensor in open_policy_weights(parent, read_manifest(parent)).items()
    }
    for name, index in {
        "backbone.vision.cameras.weight": np.s_[1:],
        "backbone.vision.to_tokens.weight": np.s_[16:],
        "backbone.state.weight": np.s_[:, [2, 0]],
        "ear.embed.weight": np.s_[:, [2, 1]],
        "head.out.bias": [2, 1],
    }.items():
        assert torch.equal(actual[name].read(), source[name][index]), name


def test_statistics_are_recomputed_on_request_and_for_another_embodiment(parent, tmp_path, caplog):
    def compute_state_mean(data, **train):
        return (
            build_setup(build_config(data, tmp_path, start=parent, **train))
            .data.codec.statistics["state"]
            .mean
        )

    inherited = read_manifest(parent).codec.statistics["state"].mean
    data = write_dataset(tmp_path / "same", [7], scale=1.2)
    assert compute_state_mean(data) == inherited
    expected = open_dataset(data).read_episode(0).state.mean(0)
    assert compute_state_mean(data, recompute_statistics=True) == pytest.approx(expected, abs=1e-5)

    embodiment = replace(
        EMBODIMENT, actions=tuple(replace(action, unit="deg") for action in EMBODIMENT.actions)
    )
    data = write_dataset(tmp_path / "degrees", [7], embodiment, scale=60)
    assert compute_state_mean(data) == pytest.approx(50 * expected, abs=1e-3)
    assert "base is in deg, not rad" in caplog.text


def test_only_saturated_dimension_gets_new_statistics(parent, tmp_path):
    data = write_dataset(tmp_path / "data", [7], scale=np.array([1, 3.2, 1]))
    actual = build_setup(build_config(data, tmp_path, start=parent)).data.codec.statistics["state"].mean
    inherited = read_manifest(parent).codec.statistics["state"].mean
    assert actual[::2] == inherited[::2]
    assert actual[1] == pytest.approx(open_dataset(data).read_episode(0).state[:, 1].mean())


def test_episodes_of_any_ancestor_are_not_held_out(data, parent, tmp_path):
    other_data = write_dataset(tmp_path / "other", [20, 21])
    child = train(build_config(other_data, tmp_path / "child", start=parent)).checkpoint
    extended = write_dataset(tmp_path / "extended", [30, 31, *reversed(range(6))])
    trained_on = set(read_manifest(parent).trained_on)

    evaluation_dataset = open_evaluation_dataset(extended, read_manifest(child))
    expected = [episode.fingerprint not in trained_on for episode in evaluation_dataset.summaries]
    assert [evaluation_dataset.is_held_out(index) for index in range(8)] == expected
    assert sum(expected) == 4

    for settings in ({}, {"state_dims": [0, 1]}):
        config = build_config(extended, tmp_path / "run", settings | {"held_out": 0.9}, start=child)
        training_data = build_setup(config).data
        is_held_out = [
            fingerprint not in training_data.trained_on for fingerprint in training_data.fingerprints[0]
        ]
        assert sum(is_held_out) == sum(np.logical_and(is_held_out, expected)) > 2
        assert settings or is_held_out[2:] == expected[2:]


def test_trimmed_copy_with_other_dimensions_is_not_held_out(data, parent, tmp_path):
    dataset, manifest = open_dataset(data), read_manifest(parent)
    for index in range(len(dataset)):
        episode = dataset.read_episode(index)
        trimmed = Episode("trimmed", episode.state[2:-2], episode.action[2:-2], episode.instructions[2:-2])
        images = {camera: list(dataset.iter_frames(index, camera))[2:-2] for camera in EMBODIMENT.cameras}
        write_episode(tmp_path / f"trimmed/episode_{index}.h5", EMBODIMENT, trimmed, images)
    expected = open_evaluation_dataset(data, manifest).held_out_indices
    assert len(expected) == 2
    assert open_evaluation_dataset(tmp_path / "trimmed", manifest).held_out_indices == expected

    settings = DatasetConfig(state_dims=[2, 0], action_dims=[2, 0])
    episodes = list(map(open_dataset(tmp_path / "trimmed", settings).read_episode, range(6)))
    sketches = SketchIndex(manifest.sketches)
    assert [
        index for index, episode in enumerate(episodes) if not sketches.has_overlap(hash_windows(episode))
    ] == expected


def test_motion_common_to_all_episodes_is_not_overlap():
    rng = np.random.default_rng(0)
    common_motion = rng.normal(size=(60, 3))
    trajectories = [np.vstack([common_motion, rng.normal(size=(60, 3))]) for _ in range(20)]
    hashes = [hash_windows(Episode("", trajectory, trajectory, [""] * 120)) for trajectory in trajectories]
    sketches = build_sketches({str(index): hashes[index][:CANDIDATE_COUNT] for index in range(5)})
    sketch_index = SketchIndex(list(sketches.values()))
    assert list(map(sketch_index.has_overlap, hashes)) == [True] * 5 + [False] * 15


@pytest.fixture(scope="module")
def wrapping_data(tmp_path_factory):
    """The base joint oscillates around π, and is reported from -π to π."""
    directory = write_dataset(tmp_path_factory.mktemp("wrapping"), range(3))
    for path in directory.glob("*.h5"):
        with h5py.File(path, "a") as file:
            for values in (file["action"], file["observations/qpos"]):
                values[:, 0] = values[:, 0] % math.tau - math.pi
    return directory


@pytest.mark.parametrize("unwrap_rotations", [False, True])
def test_rotations_are_inherited_with_statistics(wrapping_data, tmp_path, unwrap_rotations):
    settings = {"unwrap_rotations": unwrap_rotations}
    start = train(build_config(wrapping_data, tmp_path / "parent", settings)).checkpoint

    def build_codec(settings=None, **train):
        return build_setup(build_config(wrapping_data, tmp_path, settings, start=start, **train)).data.codec

    assert build_codec() == read_manifest(start).codec
    assert build_codec(recompute_statistics=True).rotations.state
    if unwrap_rotations:
        with pytest.raises(acot.AcotError, match="unwrap_rotations is false"):
            build_codec({"unwrap_rotations": False})


def test_angle_wrap_does_not_inflate_errors_without_rotations(wrapping_data, tmp_path):
    result = train(build_config(wrapping_data, tmp_path, {"unwrap_rotations": False}))
    manifest = read_manifest(result.checkpoint)
    assert (
        build_setup(build_config(wrapping_data, tmp_path, {"unwrap_rotations": False}), True)
        .data.embodiments[0]
        .evaluation_rotations.actions
    )
    evaluation_dataset = open_evaluation_dataset(wrapping_data, manifest)

    def plan_constant_pose(requests):
        return [Plan(np.tile(request.observation.state, (1, 4, 1)), np.arange(4)) for request in requests]

    policy = SimpleNamespace(embodiment=EMBODIMENT, plan_batch=plan_constant_pose)
    base_joint = compute_open_loop_metrics(policy, evaluation_dataset, range(3), seed=0).dimensions[0]
    assert max(base_joint.action_rmse, base_joint.baseline_rmse) < 0.3


def test_held_out_count_leaves_new_episodes_to_train_on():
    assert _select_held_out(list("abcde"), (), 0.1, 105) == {"a"}
    assert _select_held_out(list("abcde"), set("de"), 0.1, 105) == set("ade")
    assert _select_held_out(list("abc"), set("abc"), 0.1, 3) == {"a"}
    assert _select_held_out(list("abc"), set("abc"), 0, 30) == set()


def test_held_out_is_unknown_for_imported_checkpoint_and_descendants(data, parent, tmp_path):
    imported, manifest = shutil.copytree(parent, tmp_path / "imported"), read_manifest(parent)
    checksums = {name: manifest.checksums[name] for name in manifest.list_files("model")}
    write_manifest(imported, Manifest(codec=manifest.codec), checksums)
    assert open_evaluation_dataset(data, read_manifest(imported)).is_held_out(0) is None
    child = train(build_config(data, tmp_path / "run", start=imported)).checkpoint
    evaluation_dataset = open_evaluation_dataset(data, read_manifest(child))
    assert sorted(map(str, map(evaluation_dataset.is_held_out, range(6)))) == [*["False"] * 5, "None"]


@pytest.mark.parametrize(("start", "expected"), [(None, True), ("/runs/parent", False)])
def test_format_3_fine_tune_has_unknown_training_data(tmp_path, start, expected):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/v3/run", tmp_path / "run")
    (run / "settings.json").write_text(json.dumps({"train": {"start": start}}))
    assert read_manifest(find_checkpoint(str(run))).is_training_data_known is expected
