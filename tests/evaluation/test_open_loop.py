"""Open-loop evaluation and monitor calibration on a dataset."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.data.frames import FrameTable
from acot.envs.piper import EMBODIMENT
from acot.evaluation.config import CalibrationConfig, DatasetEvaluationConfig
from acot.evaluation.dataset import open_evaluation_dataset
from acot.evaluation.monitor_calibration import calibrate_monitor, select_calibration_episodes
from acot.evaluation.open_loop import compute_open_loop_metrics
from acot.evaluation.reference_controls import MismatchedReferences
from acot.evaluation.runner import evaluate_dataset
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot_cli import evaluation_report


@pytest.fixture(scope="module")
def evaluation_data(trained_run, demonstrations):
    return open_evaluation_dataset(demonstrations, read_manifest(find_checkpoint(str(trained_run))))


class ReferenceFollowingPolicy(acot.Policy):
    """Its reference repeats the current state. Its chunk is `head(reference)` plus noise."""

    embodiment = EMBODIMENT

    def __init__(self, head):
        self.head, self.requests = head, []

    def monitor(self, replan_every=None):
        return Monitor(np.ones(7))

    def plan_batch(self, requests):
        self.requests += requests
        return list(map(self.create_plan, requests))

    def create_plan(self, request):
        reference = (
            np.tile(request.observation.state, (4, 1)) if request.reference is None else request.reference
        )
        noise = np.random.default_rng(request.seed).normal(0, 1e-3, (request.samples, 4, 7))
        return acot.Plan(self.head(reference) + noise, np.arange(4), reference + noise, np.arange(4))


@pytest.mark.parametrize(
    ("head", "fragments", "oracle_equivalents"),
    [
        (lambda reference: reference, ["head uses", "is sensitive to temporal order", "Exposure gap"], []),
        (
            lambda reference: reference.mean(0),
            ["head uses", "is insensitive to temporal order", "Exposure gap"],
            ["reversed_"],
        ),
        (lambda reference: 0, ["mostly ignores", "exposure gap is small"], ["", "other_", "reversed_"]),
    ],
)
def test_open_loop_metrics_describe_reference_usage(evaluation_data, head, fragments, oracle_equivalents):
    result = compute_open_loop_metrics(ReferenceFollowingPolicy(head), evaluation_data, [0, 1], seed=0)
    assert all(fragment in line for fragment, line in zip(fragments, result.reading, strict=True))
    for prefix in ("", "other_", "reversed_"):  # Equal only if the noise is the same
        is_equal = getattr(result, f"{prefix}action_rmse") == pytest.approx(
            result.oracle_action_rmse, rel=1e-6
        )
        assert is_equal == (prefix in oracle_equivalents)


def test_look_ahead_masks_timesteps_past_episode_end(evaluation_data):
    episode = evaluation_data.read_episode(evaluation_data.held_out_indices[0])
    policy = ReferenceFollowingPolicy(lambda reference: reference)
    policy.manifest = evaluation_data.manifest
    result = evaluate_dataset(policy, DatasetEvaluationConfig(evaluation_data.dataset.path, episodes=1))
    last_timestep, text = result.look_ahead[3], evaluation_report.format_dataset_result(result)
    assert next(line for line in text.splitlines() if "step 3" in line).endswith(f" {len(episode) - 3}")
    expected = np.sqrt(np.mean(np.square(episode.action[3:] - episode.state[:-3])))
    assert (last_timestep.step, last_timestep.seconds, last_timestep.frames) == (3, 0.3, len(episode) - 3)
    assert last_timestep.reference_rmse == pytest.approx(expected, rel=0.01)
    mean_action_rmse = np.sqrt(np.mean(np.square(episode.action[3:] - episode.action.mean(0))))
    assert last_timestep.baseline_rmse == pytest.approx(min(expected, mean_action_rmse), rel=1e-5)


def test_evaluate_dataset_ranks_episodes_and_writes_report(evaluation_data, tmp_path):
    policy = ReferenceFollowingPolicy(lambda reference: reference)
    policy.manifest, path = evaluation_data.manifest, evaluation_data.dataset.path
    result = acot.evaluate(policy, data=path, actions_per_chunk=1, output_directory=tmp_path)
    assert result.by_episode[0].action_rmse > result.by_episode[1].action_rmse
    episodes = {
        episode.name: episode
        for episode in map(evaluation_data.read_episode, evaluation_data.held_out_indices)
    }
    for metrics in result.by_episode:  # The first action of each chunk is the state.
        errors = np.square(episodes[metrics.name].action - episodes[metrics.name].state)
        assert metrics.action_rmse == pytest.approx(errors.mean() ** 0.5, rel=0.01)
        assert metrics.worst_dimension == EMBODIMENT.action_names[errors.sum(0).argmax()]
        assert errors.sum(1)[metrics.worst_frame] == pytest.approx(errors.sum(1).max(), rel=0.05)
    assert json.loads(result.report_path.read_text())["by_episode"] == list(map(vars, result.by_episode))
    with pytest.raises(acot.AcotError, match="not empty"):
        acot.evaluate(policy, data=path, output_directory=tmp_path)
    with pytest.raises(acot.AcotError, match="at most 4, the policy's chunk length, got 5"):
        compute_open_loop_metrics(policy, evaluation_data, [0], seed=0, actions_per_chunk=5)


@pytest.mark.parametrize(("episode_count", "source"), [(2, "another episode"), (1, "half an episode away")])
def test_mismatched_references_are_shifted_to_current_state(evaluation_data, episode_count, source):
    episode, source_episode = evaluation_data.read_episode(0), evaluation_data.read_episode(episode_count - 1)
    subset = replace(evaluation_data, summaries=evaluation_data.summaries[:episode_count])
    mismatched = MismatchedReferences(subset, [0], FrameTable.from_episodes([episode]), seed=0)
    references = mismatched.get_references(np.arange(len(episode)), np.arange(1))[:, 0]
    relative_mask = np.array([1] * 6 + [0])  # The gripper is not relative.
    distances = np.abs(
        (references - relative_mask * episode.state)[:, None]
        - (source_episode.action - relative_mask * source_episode.state)
    )
    assert distances.max(2).min(1).max() < 1e-5
    assert np.abs(references - episode.action).max() > 0.01
    assert mismatched.source == source


@pytest.mark.parametrize(("actions_per_chunk", "interval"), [(None, 5), (3, 3)])
def test_calibrate_monitor_plans_at_replan_interval(evaluation_data, tmp_path, actions_per_chunk, interval):
    indices, policy = (
        select_calibration_episodes(evaluation_data),
        ReferenceFollowingPolicy(lambda reference: reference),
    )
    assert indices == evaluation_data.held_out_indices and len(indices) == 2
    policy.manifest, policy.directory = evaluation_data.manifest, tmp_path
    config = CalibrationConfig(
        DatasetEvaluationConfig(evaluation_data.dataset.path, actions_per_chunk=actions_per_chunk), 0.4
    )
    calibration = calibrate_monitor(policy, config).calibration
    expected_states = np.concatenate(
        [evaluation_data.read_episode(index).state[::interval] for index in indices]
    )
    np.testing.assert_array_equal([request.observation.state for request in policy.requests], expected_states)
    assert {request.samples for request in policy.requests} == {MONITOR_SAMPLE_COUNT}
    assert calibration.episodes == 2 and calibration.threshold > 0


def test_calibrate_monitor_counts_duplicate_episodes_once(cli, trained_run, evaluation_data):
    shutil.copytree(trained_run, "run")
    shutil.copytree(evaluation_data.dataset.path, "data")
    shutil.copy(
        *evaluation_data.dataset.list_files(evaluation_data.held_out_indices[0]), "data/episode_00099.h5"
    )
    command = ("eval", "run", "--data", "data", "--calibrate", "--false-alarm-rate")
    assert re.search("requires at least 3 successful episodes, but .*data has 2 ", cli(*command, 0.25).err)
    assert cli(*command, 0.4, "--json").json()["threshold"] == acot.load("run").monitor().threshold
