"""Read-only checks of a robot and its cameras against a policy's training data, for `acot robot check`."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from acot.cameras import camera as cameras
from acot.checkpoints.manifest import Manifest
from acot.checkpoints.selection import open_checkpoint
from acot.config import DatasetConfig, load_dataset_config
from acot.control.clock import Clock
from acot.control.compatibility import adapt_arm
from acot.data.dataset import Dataset, open_dataset
from acot.data.episode_selectors import EPISODE_SELECTOR_KEYS
from acot.errors import AcotError, RobotError
from acot.robots.base import Driver, Profile
from acot.robots.composite_arm import CompositeArm
from acot.robots.driver_validation import get_driver_travel, open_validated_driver, read_validated_pose
from acot.robots.motions import validate_rest_poses
from acot.utils.hub import is_hub_uri

SAMPLE_EPISODE_COUNT = 3
MAX_FINE_RANGE = 15  # Over two turns in radians


@dataclass(frozen=True)
class ArmReading:
    """One arm's status, in the profile's units. The field names are --json keys."""

    port: str
    pose: list[float]
    powered: bool | None  # None if the arm does not report it
    limits: list[list[float]] | None = None  # The minimum and maximum pose, if the arm reports them


@dataclass(frozen=True)
class JointReading:
    """One state dimension, in the policy's units. The field names are --json keys."""

    name: str
    unit: str
    now: float  # The measured value
    trained: tuple[float, float] | None = None  # Its range in the training data


class RobotDiagnostics(ExitStack):
    """Checks each component independently, so that one run reports every problem."""

    def __init__(self, profile: Profile, clock: Clock) -> None:
        super().__init__()
        self.profile, self.clock = profile, clock
        self.problems: list[str] = []
        self.arms: list[ArmReading] = []
        self.joints: list[JointReading] = []
        self.cameras: dict[str, cameras.Camera] = {}
        self.training_images: dict[str, list[np.ndarray]] = {}  # The first frames of a few episodes
        self.dataset_path: Path | None = None
        self.workspace_summary: str | None = None

    def run(
        self,
        checkpoint: str | None,
        dataset_path: Path | None,
        config_file: Path | None,
        overrides: list[str],
    ) -> None:
        arm, checkpoint_directory, manifest = self._open_arms(), None, None
        for name, camera_config in self.profile.cameras.items():
            with self._collect_errors():
                camera = cameras.open_camera(
                    self.profile.file, name, camera_config, self.clock, self.profile.fps
                )
                self.cameras[name] = self.enter_context(closing(camera))
        # A server is checked by `acot run --dry-run` instead.
        if checkpoint and (is_hub_uri(checkpoint) or "://" not in checkpoint):
            with self._collect_errors():
                checkpoint_directory, manifest = open_checkpoint(checkpoint, arm.embodiment if arm else None)
        if arm:
            with self._collect_errors():
                self._compare_with_checkpoint(arm, manifest)
            with self._collect_errors():
                validate_rest_poses(arm)
        training_path = None  # The first dataset of a co-trained run may belong to another embodiment.
        if checkpoint_directory and manifest and not manifest.embodiments:
            training_path = _find_training_dataset(checkpoint_directory)
        self.dataset_path = dataset_path or training_path
        if (config_file or overrides) and not self.dataset_path:
            option = f"--config {config_file}" if config_file else "--set"
            self.problems.append(f"{option} requires a dataset. Add --data PATH.")
        if self.dataset_path:
            with self._collect_errors():
                dataset_config = load_dataset_config(self.dataset_path, config_file, overrides=overrides)
                if manifest and manifest.datasets and not config_file:
                    is_training_data = self.dataset_path.resolve() == training_path
                    stored = manifest.datasets[0].settings.model_dump(
                        exclude=None if is_training_data else set(EPISODE_SELECTOR_KEYS)
                    )
                    dataset_config = DatasetConfig(**stored | dataset_config.model_dump(exclude_unset=True))
                self._read_training_images(open_dataset(self.dataset_path, dataset_config))

    def read_images(self) -> dict[str, np.ndarray]:
        images = {}
        for name, camera in self.cameras.items():
            with self._collect_errors():
                images[name] = camera.read_latest()
        return images

    def _open_arms(self) -> CompositeArm | None:
        drivers: list[Driver] = []
        for arm in self.profile.arms:
            with self._collect_errors():
                self.profile.validate_dry_run()
                driver = self.enter_context(
                    closing(open_validated_driver(self.profile, arm, self.clock, False))
                )
                pose = read_validated_pose(self.profile, arm, driver)
                travel = get_driver_travel(self.profile, driver)
                states = driver.get_power_states()
                self.arms.append(
                    ArmReading(arm.port, _round_pose(pose, travel), any(states) if states else None)
                )
                if faults := driver.get_faults():
                    raise RobotError(f"{arm.port}: {' '.join(faults)}")
                if driver.travel is not None:
                    self.arms[-1] = replace(
                        self.arms[-1], limits=[_round_pose(row, travel) for row in travel]
                    )
                drivers.append(driver)
        if len(drivers) == len(self.profile.arms):
            with self._collect_errors():
                return CompositeArm(self.profile, drivers, {})
        return None

    def _compare_with_checkpoint(self, arm: CompositeArm, manifest: Manifest | None) -> None:
        self.joints = [
            JointReading(action.name, action.unit, value)
            for action, value in zip(arm.embodiment.actions, arm.state().tolist(), strict=True)
        ]
        self.workspace_summary = (
            workspace.describe_gripper(arm.state())
            if (workspace := arm.limits.workspace)
            else "The workspace is not checked, because the profile has no model in [kinematics]."
        )
        if manifest is None:
            return
        arm_names, policy_names = arm.embodiment.state_names, manifest.codec.embodiment.state_names
        statistics = manifest.codec.robot_statistics["state"]
        space = manifest.codec.embodiment.action_space or self.profile.data_action_space
        is_converted = space and (space.is_cartesian("state") or space.state_gripper is not None)
        if len(policy_names) == len(arm_names) and not is_converted:
            for index, joint in enumerate(self.joints):
                policy_index = (
                    policy_names.index(joint.name) if set(policy_names) == set(arm_names) else index
                )
                training_range = statistics.min[policy_index], statistics.max[policy_index]
                self.joints[index] = replace(joint, trained=training_range)
        adapt_arm(arm, manifest.signature, self.profile.declared_metadata, self.read_images())

    def _read_training_images(self, dataset: Dataset) -> None:
        episode_indices = np.linspace(
            0, len(dataset) - 1, min(len(dataset), SAMPLE_EPISODE_COUNT), dtype=int
        ).tolist()
        for camera in dataset.embodiment.cameras:
            first_frames = (next(dataset.iter_frames(index, camera), None) for index in episode_indices)
            self.training_images[camera] = [image for image in first_frames if image is not None]

    @contextmanager
    def _collect_errors(self) -> Iterator[None]:
        try:
            yield
        except AcotError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def _round_pose(pose: np.ndarray, travel: np.ndarray) -> list[float]:
    """One decimal, or three where the range [2, J + 1] is unknown or as small as in radians and meters."""
    spans = np.ptp(travel, axis=0)
    is_coarse = np.isfinite(spans) & (spans > MAX_FINE_RANGE)
    return (np.where(is_coarse, pose.round(1), pose.round(3)) + 0.0).tolist()  # Adding zero turns -0 into 0.


def _find_training_dataset(checkpoint: Path) -> Path | None:
    """The first dataset of the checkpoint's run, if the run directory and the dataset still exist."""
    try:
        data = json.loads((checkpoint.parent.parent / "settings.json").read_bytes())["data"]
        path = Path(data["path"] or data["mix"][0]["path"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return path if path.exists() else None
