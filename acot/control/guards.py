"""Safety guards: plan validation, range, speed and workspace limits, and tracking-error detection."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from acot.errors import HOME_HINT, RobotError
from acot.types import Dimension, Embodiment, Limits, Plan, compute_gripper_mask

MAX_LAG_SECONDS = 0.5  # The tracking error is measured against all commands in this window.
TRACKING_TOLERANCE_FRACTION = 0.05  # Fraction of a joint's range
MIN_TRACKING_TOLERANCE_DEGREES = 5.0  # For joints with a narrow range
GRIPPER_OVERSHOOT_FRACTION = 0.05  # Clipping by less than this fraction of the range is not reported.
MAX_START_DISTANCE_DEGREES = 15.0  # Distance from the arm's pose to the first plan's first action
# One percent of an SO-101 joint's range is about one degree.
UNITS_PER_DEGREE = {"rad": np.pi / 180, "deg": 1.0, "percent": 1.0}


class UnsafeMotionError(RobotError):
    """The control loop stopped, and the arm holds its pose."""


class UnsafePlanError(UnsafeMotionError):
    """The policy returned an invalid plan."""


class Guard:
    """Clips every command to the arm's range, and to its speed limit relative to the previous command.

    If the arm's kinematics are known, the path to the command also stays inside the workspace.
    A dimension with an infinite speed limit, such as a benchmark's delta action, needs no `state_index`.
    """

    def __init__(self, embodiment: Embodiment, limits: Limits, state: np.ndarray) -> None:
        _validate_measured_dimensions(embodiment, ~np.isposinf(limits.speed))
        _validate_finite_state(state)
        self.fps = embodiment.fps or 1
        self.limits, self.max_delta = limits, limits.speed / self.fps
        self.dimensions = embodiment.actions
        self.last_command = self._select_positions(state)
        self._measured: np.ndarray | None = None  # The positions [A] that were measured in this tick
        self._previous_measured = self.last_command
        self.events: Counter[str] = Counter()

    def validate_state(self, state: np.ndarray) -> None:
        _validate_finite_state(state)
        self._measured = self._select_positions(state)

    def validate_plan(self, plan: Plan) -> None:
        """Clipping propagates NaN, so the entire plan is validated before any action is executed."""
        self.validate_actions(
            plan.actions if plan.action_samples.ndim and len(plan.action_samples) else np.empty(0)
        )

    def validate_actions(self, actions: np.ndarray) -> None:
        if actions.shape[1:] != self.last_command.shape or not len(actions):
            raise UnsafePlanError(
                f"The plan has shape {actions.shape}, but the arm takes {len(self.last_command)} values."
            )
        if actions.dtype.kind not in "fiu" or not np.isfinite(actions).all():
            raise UnsafePlanError("The plan contains a non-finite value, so the arm holds its pose.")

    def limit_action(self, action: np.ndarray) -> np.ndarray:
        """Return the command [A] for one action of a validated plan."""
        in_range = np.clip(action, *self._get_range())
        # The speed limit follows the range, so an arm that starts outside its range returns gradually.
        command = np.clip(in_range, self.last_command - self.max_delta, self.last_command + self.max_delta)
        is_blocked = False
        if workspace := self.limits.workspace:
            measured, self._measured = self.last_command if self._measured is None else self._measured, None
            velocity, self._previous_measured = (measured - self._previous_measured) * self.fps, measured
            command, is_blocked = workspace.limit_command(
                self.last_command, command, measured, velocity, 1 / self.fps
            )
            self.events["workspace"] += is_blocked
        self.events["range"] += bool((in_range != action).any())
        self.events["speed"] += bool((command != in_range).any()) and not is_blocked
        self.last_command = command
        return command

    def _get_range(self) -> tuple[np.ndarray, np.ndarray]:
        return self.limits.low, self.limits.high

    def _select_positions(self, state: np.ndarray) -> np.ndarray:
        indices = (dimension.state_index for dimension in self.dimensions)
        return np.array([0 if index is None else state[index] for index in indices], float)


class ArmGuard(Guard):
    """The guard for hardware. It also stops an arm whose tracking error exceeds the tolerance."""

    def __init__(self, embodiment: Embodiment, limits: Limits, state: np.ndarray) -> None:
        _validate_measured_dimensions(embodiment, np.ones(embodiment.action_dim, bool))
        super().__init__(embodiment, limits, state)
        self.state_indices = [
            dimension.state_index for dimension in embodiment.actions if dimension.state_index is not None
        ]
        self.gripper_mask = compute_gripper_mask(embodiment)
        # Grippers are exempt, because one that holds an object never reaches its target.
        self._units_per_degree = np.where(
            self.gripper_mask,
            np.inf,
            [UNITS_PER_DEGREE.get(dimension.unit, 0) for dimension in self.dimensions],
        )
        self.tracking_tolerance = np.maximum(
            TRACKING_TOLERANCE_FRACTION * (limits.high - limits.low),
            MIN_TRACKING_TOLERANCE_DEGREES * self._units_per_degree,
        )
        self.max_start_distance_degrees: float | None = None  # Reset to None after the first valid plan
        self._clip_counts = np.zeros(len(self.dimensions), int)
        self._recent_commands = deque([self.last_command], maxlen=round(MAX_LAG_SECONDS * self.fps) + 1)

    def keep_gripper_commands(self, pose: np.ndarray) -> np.ndarray:
        return np.where(self.gripper_mask, self.last_command, pose)

    def compute_distance_degrees(self, pose: np.ndarray) -> float:
        """The largest distance of a joint from `pose` [A] at the last command. Grippers are exempt."""
        is_angle = self._units_per_degree > 0
        return float(
            (np.abs(pose - self.last_command)[is_angle] / self._units_per_degree[is_angle]).max(initial=0)
        )

    def reset(self, state: np.ndarray) -> None:
        """Resume from the measured pose. Grippers keep their command, so that they do not drop an object."""
        _validate_finite_state(state)
        self.last_command = self.keep_gripper_commands(state[self.state_indices])
        self._previous_measured = self.last_command
        self._recent_commands.clear()
        self._recent_commands.append(self.last_command)

    def validate_state(self, state: np.ndarray) -> None:
        super().validate_state(state)
        position, recent_commands = state[self.state_indices], np.array(self._recent_commands)
        excess = (
            np.maximum(recent_commands.min(0) - position, position - recent_commands.max(0))
            - self.tracking_tolerance
        )
        if excess.max() > 0:
            index = int(excess.argmax())
            joint = self.dimensions[index]
            raise UnsafeMotionError(
                f"'{joint.name}' does not follow its commands: it is at {position[index]:.3g} {joint.unit}, "
                f"but its target is {self.last_command[index]:.3g}. The arm holds its pose. "
                "Check for an obstacle, or lower the speed limit."
            )

    def validate_plan(self, plan: Plan) -> None:
        """Also validates the other samples and the references, so that the monitor never scores NaN."""
        super().validate_plan(plan)
        for samples in (plan.action_samples, plan.reference_samples):
            for actions in () if samples is None else samples:
                self.validate_actions(actions)
        if self.max_start_distance_degrees is not None:
            self._validate_start_distance(plan.actions[0], self.max_start_distance_degrees)
            self.max_start_distance_degrees = None

    def limit_action(self, action: np.ndarray) -> np.ndarray:
        self.validate_actions(action[None])  # Blending two huge plans can overflow.
        is_clipped = compute_clip_mask(self.dimensions, *self._get_range(), action)
        self._clip_counts += is_clipped
        is_tolerated = self.gripper_mask & ~is_clipped  # Clipped here, so that it is not a `range` event
        action = np.where(is_tolerated, np.clip(action, self.limits.low, self.limits.high), action)
        self._recent_commands.append(command := super().limit_action(action))
        return command

    def pop_clipping_warning(self) -> str:
        """Describe the commands clipped to the range since the last call. Empty if there were none."""
        counts, self._clip_counts = self._clip_counts, np.zeros_like(self._clip_counts)
        return describe_clipping(self.dimensions, self.limits, counts)

    def _validate_start_distance(self, first_action: np.ndarray, max_degrees: float) -> None:
        """Absolute positions start near the arm's pose. Deltas, velocities and other units do not."""
        max_distance = np.maximum(self.tracking_tolerance, max_degrees * self._units_per_degree)
        excess = np.abs(first_action - self.last_command) - max_distance
        if excess[index := int(excess.argmax())] > 0:
            joint = self.dimensions[index]
            raise UnsafeMotionError(
                f"The first plan starts '{joint.name}' at {first_action[index]:.3g} {joint.unit}, but the "
                f"joint is at {self.last_command[index]:.3g}, so the plan was not executed. The policy must "
                f"return absolute positions in the profile's joint_unit, and start near the arm. {HOME_HINT}"
            )

    def _get_range(self) -> tuple[np.ndarray, np.ndarray]:
        """A joint that starts outside its range cannot move further out, and is not forced back."""
        return np.minimum(self.limits.low, self.last_command), np.maximum(self.limits.high, self.last_command)


def compute_clip_mask(
    dimensions: Sequence[Dimension], low: np.ndarray, high: np.ndarray, commands: np.ndarray
) -> np.ndarray:
    """Mask of the `commands` [..., A] outside the range. Small gripper overshoots are tolerated."""
    gripper_mask = np.array([dimension.kind == "gripper" for dimension in dimensions])
    tolerance = gripper_mask * GRIPPER_OVERSHOOT_FRACTION * (high - low)
    return (commands < low - tolerance) | (commands > high + tolerance)


def describe_clipping(dimensions: Sequence[Dimension], limits: Limits, counts: np.ndarray) -> str:
    """`counts` [A] is the number of clipped commands per dimension. Empty if all are zero."""
    details = [
        f"{count} for '{dimension.name}' ({low:.3g} to {high:.3g} {dimension.unit})"
        for dimension, low, high, count in zip(dimensions, limits.low, limits.high, counts, strict=True)
        if count
    ]
    return f"Commands outside the arm's limits are clipped: {', '.join(details)}." if details else ""


def _validate_measured_dimensions(embodiment: Embodiment, limited_mask: np.ndarray) -> None:
    """`limited_mask` [A] marks the dimensions that have a speed limit."""
    unmeasured_mask = np.array([dimension.state_index is None for dimension in embodiment.actions])
    if (limited_mask & (unmeasured_mask | (embodiment.fps is None))).any():
        raise UnsafeMotionError(
            "A speed limit requires the embodiment's fps and a state_index for each action."
        )


def _validate_finite_state(state: np.ndarray) -> None:
    if not np.isfinite(state).all():
        raise UnsafeMotionError("The arm reports a non-finite joint position.")
