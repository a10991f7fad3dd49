"""Files of every format version still load and give the same results. Never regenerate them."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

import acot
from acot.checkpoints.manifest import find_checkpoint, read_manifest
from acot.config import PAPER_SETTINGS, load_config
from acot.data.dataset import open_dataset
from acot.training.trainer import train
from tests.data.builders import ARM

VERSION_DIRECTORIES = sorted(Path(__file__).parents[1].glob("stored/v*"))
POLICY_DIRECTORIES = [
    policy
    for directory in VERSION_DIRECTORIES
    for policy in (directory / "run", *sorted(directory.glob("export-*")))
]


@pytest.mark.parametrize(
    "policy", POLICY_DIRECTORIES, ids=lambda policy: f"{policy.parent.name}-{policy.name}"
)
def test_stored_policy_reproduces_stored_actions(policy):
    directory = policy.parent
    dataset = open_dataset(directory / "data")
    episode = dataset.read_episode(0)
    images = {name: next(dataset.iter_frames(0, name)) for name in ARM.cameras}
    plan = acot.load(policy, device="cpu", precision="float32").plan(
        acot.Observation(images, episode.state[0], episode.instructions[0])
    )
    assert dataset.embodiment == ARM
    # An export has separate expected actions, since it may have rounded the weights.
    expected = np.loadtxt((directory if policy.name == "run" else policy) / "actions.txt")
    np.testing.assert_allclose(plan.actions, expected, atol=2e-3)


@pytest.mark.parametrize("directory", VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def test_stored_run_resumes_from_its_config(directory, tmp_path, caplog):
    config = shutil.copytree(directory, tmp_path / "copy") / "config.toml"
    caplog.set_level(logging.INFO, "acot")
    assert train(load_config(config, ["train.steps=3"]), resume=True).step == 3
    assert "from step 2" in caplog.messages[-1]


def test_weights_id_matches_format_1_evaluation_logs():
    assert (
        read_manifest(find_checkpoint(str(VERSION_DIRECTORIES[2] / "run"))).compute_weights_id()
        == "90405577c2e2ef40"
    )


def test_stored_formats_keep_paper_settings_and_monitor_threshold():
    version_1, version_2 = (
        acot.load(directory / "run", device="cpu") for directory in VERSION_DIRECTORIES[:2]
    )
    assert version_1.codec.model.model_dump(include=set(PAPER_SETTINGS)) == PAPER_SETTINGS
    assert (version_1.monitor().threshold, version_2.monitor().threshold) == (None, 0.5)
