"""Compatibility checks, warm-up and latency measurement, before the arm is enabled."""

import warnings
from dataclasses import dataclass, replace
from operator import methodcaller

import numpy as np

from acot.codec.action_converter import ActionConverter
from acot.compatibility import create_converter, get_measured_indices, validate_plan
from acot.compatibility.signature import DeclaredMetadata, get_signature
from acot.control.arm import Arm
from acot.control.async_executor import LatencyTracker
from acot.control.chunk_executor import ChunkExecutor
from acot.control.clock import Clock
from acot.control.compatibility import adapt_arm, get_arm_signature
from acot.control.guards import ArmGuard
from acot.control.planner import Planner
from acot.deployment.trials import DeploymentConfig, validate_threshold
from acot.evaluation.config import validate_actions_per_chunk
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot.types import Observation, Plan, Request

MAX_TIMED_PLAN_COUNT, MAX_TIMING_SECONDS = 5, 2.0  # The measurement ends at whichever comes first.
MAX_SAMPLING_SLOWDOWN = 1.5  # Accepted latency factor for the monitor's samples, if the arm waits anyway


@dataclass(frozen=True)
class PreflightResult:
    """An arm and a planner that passed the compatibility check."""

    arm: Arm
    planner: Planner
    clock: Clock
    latency_tracker: LatencyTracker
    sample_count: int
    monitor: Monitor | None
    latency_seconds: float  # The median latency during warm-up
    has_action_statistics: bool  # Statistics confirm absolute positions. A stock server sends none.
    converter: ActionConverter | None = None  # None if the policy has the arm's joint positions

    def describe_timing(self) -> str:
        interval_seconds = self.latency_tracker.overlap_steps / self.latency_tracker.fps
        limit = "--actions-per-chunk leaves it" if self.latency_tracker.replan_every else "half a chunk lasts"
        summary = (
            f"Planning takes {self.latency_seconds * 1000:.0f} ms, "
            f"and {limit} {interval_seconds * 1000:.0f} ms"
        )
        if self.latency_tracker.is_overlapping:
            return f"{summary}, so planning overlaps with motion."
        return f"{summary}, so the arm will pause for each plan. A faster device or a server avoids that."


class DryRunArm:
    """Reads a real arm, with its fault checks, and simulates perfect tracking. It sends no command."""

    def __init__(self, arm: Arm) -> None:
        self.embodiment, self.limits, self.home = arm.embodiment, arm.limits, arm.home
        self._read_state, self.images, self._pose = arm.state, arm.images, arm.home
        self._state_indices = get_measured_indices(arm.embodiment)

    def state(self) -> np.ndarray:
        state = self._read_state().copy()
        state[self._state_indices] = self._pose
        return state

    def send(self, command: np.ndarray) -> None:
        self._pose = command

    def enable(self) -> None:
        """A no-op, like `hold` and `release`."""

    hold = release = enable


def run_preflight(
    arm: Arm,
    planner: Planner,
    config: DeploymentConfig,
    clock: Clock,
    declared_metadata: DeclaredMetadata | None = None,
) -> PreflightResult:
    """`declared_metadata` describes the training data where the policy does not."""
    signature = planner.call_with_policy(get_signature, None)
    arm = adapt_arm(arm, signature, declared_metadata)
    converter = create_converter(signature, get_arm_signature(arm, declared_metadata))
    guard = ArmGuard(arm.embodiment, arm.limits, arm.state())
    decoder = ChunkExecutor(guard, converter=converter).decoder
    monitor = planner.call_with_policy(methodcaller("monitor", config.actions_per_chunk), None)
    dry_run_arm = DryRunArm(arm)  # It reports the home pose, because the policy may reject the rest pose.
    if config.hold_on_alarm:
        validate_threshold(monitor)
    planner.call_with_policy(methodcaller("check_instruction", config.task), None)
    # The timed plans alone would miss input shapes, because the prompt's length depends on the state.
    planner.call_with_policy(methodcaller("warm_up", 1, MONITOR_SAMPLE_COUNT), None)

    def request_plan(sample_count: int, previous: Plan | None) -> Plan:
        state = decoder.observe_state(dry_run_arm.state())
        request = Request(Observation(arm.images(), state, config.task), samples=sample_count)
        if previous:
            half_horizon = len(previous.actions) // 2
            request = replace(request, previous=previous, executed=half_horizon, delay=min(1, half_horizon))
        planner.submit(request)
        while (plan := planner.poll()) is None:
            clock.sleep(0.005)
        decoder.validate_plan(plan)
        return plan

    def measure_latency(sample_count: int) -> tuple[LatencyTracker, float]:
        validate_plan(get_arm_signature(arm), first_plan := request_plan(sample_count, None), converter)
        validate_actions_per_chunk(config.actions_per_chunk, horizon := len(first_plan.actions))
        request_plan(sample_count, first_plan)
        planner.latencies.clear()  # The first call of each kind may compile.
        while len(planner.latencies) < MAX_TIMED_PLAN_COUNT and sum(planner.latencies) < MAX_TIMING_SECONDS:
            request_plan(sample_count, first_plan)
        tracker = LatencyTracker(planner.latencies, guard.fps, horizon, config.actions_per_chunk)
        return tracker, float(np.median(planner.latencies))

    sample_count = MONITOR_SAMPLE_COUNT if monitor else 1
    tracker, latency = measure_latency(sample_count)
    if monitor and not tracker.is_overlapping and not config.hold_on_alarm:
        single_sample_tracker, single_sample_latency = measure_latency(1)
        if single_sample_tracker.is_overlapping or latency > MAX_SAMPLING_SLOWDOWN * single_sample_latency:
            warnings.warn(
                "The latency allows only one sample per plan, so the monitor raises no alarms.", stacklevel=1
            )
            tracker, latency, sample_count = single_sample_tracker, single_sample_latency, 1
            monitor = Monitor(monitor.scale, None, monitor.conditions, monitor.rotations)
    planner.latencies.clear()
    return PreflightResult(
        arm=dry_run_arm if config.dry_run else arm,
        planner=planner,
        clock=clock,
        latency_tracker=tracker,
        sample_count=sample_count,
        monitor=monitor,
        latency_seconds=latency,
        has_action_statistics=signature.actions is not None,
        converter=converter,
    )
