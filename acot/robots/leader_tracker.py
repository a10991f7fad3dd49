"""Makes an arm follow its leader, for teleoperation with or without recording."""

from collections.abc import Callable

import numpy as np

from acot.control.async_executor import STALL_SECONDS
from acot.control.clock import Clock
from acot.control.guards import ArmGuard
from acot.control.interpolation import APPROACH_SPEED_FRACTION
from acot.control.loop import Tick
from acot.control.rate_limited_arm import RateLimitedArm
from acot.robots.composite_arm import CompositeArm
from acot.robots.motions import enable_arm, follow_targets
from acot.types import Observation


class LeaderTracker:
    """Enables the arm, unless the leader commands it directly. In that case `guard` is None."""

    def __init__(self, arm: CompositeArm, clock: Clock) -> None:
        self.arm, self.is_leader_detected, self.is_synchronized = arm, False, False
        self.guard: ArmGuard | None = None
        self._leader_joints: np.ndarray | None = None
        if arm.profile.has_direct_leader:
            self.env = RateLimitedArm(arm, "", clock)
        else:
            self.env, self.guard = enable_arm(arm, clock)
        self._last_tick_time = clock.get_time()

    def follow_leader(
        self, should_stop: Callable[[], bool], on_tick: Callable[[Tick], None] = lambda tick: None
    ) -> int:
        """Run until `should_stop`, then hold the arm. Returns the step count."""
        self.is_synchronized, step_count = False, 0

        def handle_tick(tick: Tick) -> None:
            nonlocal step_count
            tick_time = self.env.clock.get_time()
            on_tick(tick)
            self._last_tick_time, step_count = tick_time, step_count + 1

        if self.guard:
            follow_targets(self.env, self.guard, self._compute_target, should_stop, handle_tick)
            return step_count
        while not should_stop():  # The leader moves the arm, and its commands are reported unchanged.
            observation = Observation(self.arm.images(), self.arm.state(), self.env.instruction)
            command = self.arm.read_leader()
            self.is_leader_detected = self.is_synchronized = command is not None
            handle_tick(Tick(observation, observation.state if command is None else command))
            self.env.wait()
        self.env.hold()
        return step_count

    def has_stalled(self) -> bool:
        """Whether the previous tick is over `STALL_SECONDS` overdue."""
        return self.env.clock.get_time() - self._last_tick_time > STALL_SECONDS + self.env.period_seconds

    def _compute_target(self) -> np.ndarray:
        """The leader's pose [A], or a slow step toward it until the follower has caught up."""
        guard, pose, joint_count = self.guard, self.arm.read_leader(), self.arm.profile.joint_count
        assert guard is not None
        self.is_leader_detected = pose is not None
        if pose is None or self.has_stalled():  # The leader may move far in the meantime.
            self.is_synchronized = False
        if pose is None:
            return guard.last_command
        joints = self.arm.convert_to_poses(pose)[:, :joint_count]
        previous_joints, self._leader_joints = self._leader_joints, joints
        half_turn = np.ptp(self.arm.travel, axis=0)[:, :joint_count] / 2
        if previous_joints is not None and (np.abs(joints - previous_joints) > half_turn).any():
            self.is_synchronized = False  # The wrist's encoder wrapped around.
        displacement = np.clip(pose, guard.limits.low, guard.limits.high) - guard.last_command
        approach_steps = np.max(np.abs(displacement) / (APPROACH_SPEED_FRACTION * guard.max_delta))
        self.is_synchronized = self.is_synchronized or approach_steps <= 1
        return pose if self.is_synchronized else guard.last_command + displacement / approach_steps
