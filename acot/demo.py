"""The end-to-end demo on the built-in arm: record, train, evaluate and visualize."""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from acot.config import load_config
from acot.deployment import run_in_simulator
from acot.envs.record import get_episode_path, lock_recording_directory, record_demonstrations
from acot.errors import ConfigError
from acot.evaluation.config import SuiteEvaluationConfig
from acot.evaluation.dataset import open_evaluation_dataset
from acot.evaluation.report import REPORT_FILENAME, SuiteResult
from acot.evaluation.runner import evaluate_suite
from acot.policies.network_policy import load_policy
from acot.training.trainer import train
from acot.types import ProgressCallback
from acot.utils.filesystem import write_text
from acot.viz import reference

logger = logging.getLogger(__name__)

DEMO_SUITE = "pick"
DEMO_TASK = "pick the blue doll"
CONFIG_HEADER = "# Written by `acot demo`.\n"
# model.predicts = "rows" makes the experts predict the denoised actions instead of the flow velocity.
CONFIG_TEMPLATE = """{header}# --episodes {episodes} --steps {steps}
# Omitted settings have the values of `acot init tiny`.

[data]
path = "data"
cache = "cache"

[model]
predicts = "rows"

[train]
out = "."
steps = {steps}
optimizer = "soap"
learning_rate = 2e-3
betas = [0.9, 0.99]
steady_fraction = 0.5
save_every = 1000
"""


def run_demo(
    directory: Path, episode_count: int, step_count: int, scene_count: int, progress: ProgressCallback
) -> SuiteResult:
    """Write a run to `directory` and evaluate it. An interrupted demo in that directory is resumed."""
    config = load_config(_prepare_config_file(directory, episode_count, step_count))

    data_directory = directory / "data"
    with lock_recording_directory(data_directory):
        missing_indices = [
            index for index in range(episode_count) if not get_episode_path(data_directory, index).exists()
        ]
        record_demonstrations(DEMO_SUITE, (), data_directory, missing_indices, 0, progress)
    training_result = train(config, resume=True, progress=progress)
    if not training_result.finished:
        logger.info("Saved step %d. Run the demo again to resume.", training_result.step)
        raise KeyboardInterrupt
    shutil.rmtree(directory / "cache", ignore_errors=True)  # About 1 GB, and rebuilt in seconds

    policy = load_policy(str(training_result.checkpoint), real_time=False)
    evaluation_config = SuiteEvaluationConfig(DEMO_SUITE, episodes=scene_count, monitor=False, fail_fast=True)
    result = evaluate_suite(policy, evaluation_config, progress=progress)
    write_text(directory / REPORT_FILENAME, json.dumps(serialize_demo_result(result), indent=2))
    trial = run_in_simulator(policy, DEMO_TASK, 0, directory / "run.h5")
    trial_data = open_evaluation_dataset(trial.episode, policy.manifest, keep_failed=True)
    reference.visualize_episode(policy, trial_data, 0, directory / "reference.html")
    return result


def serialize_demo_result(result: SuiteResult) -> dict[str, Any]:
    """The content of the demo's eval.json and --json output."""
    conditions = result.conditions
    header = {"suite": conditions.suite, "seed": conditions.seed, "mujoco": conditions.versions.get("mujoco")}
    return header | result.serialize_metrics()


def _prepare_config_file(directory: Path, episode_count: int, step_count: int) -> Path:
    """Write config.toml, or check that the existing one is from a demo with the same options."""
    path = directory / "config.toml"
    expected = CONFIG_TEMPLATE.format(header=CONFIG_HEADER, episodes=episode_count, steps=step_count)
    existing = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    if existing.startswith(CONFIG_HEADER):
        if (options := existing.split("\n")[1]) != expected.split("\n")[1]:
            raise ConfigError(
                f"{directory} contains a demo with {options.lstrip('# ')}. "
                "Pass the same options, or a different --out."
            )
        logger.info("Resuming the demo in %s. To restart, delete that directory or pass --out.", directory)
    elif directory.exists() and any(directory.iterdir()):
        raise ConfigError(f"{directory} is not empty and contains no demo. Pass a different --out.")
    else:
        write_text(path, expected)
    return path
