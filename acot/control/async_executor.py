"""Executes one chunk while the next is planned. docs/how-to/run-a-policy.md explains the timing."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from statistics import median

import numpy as np

from acot.codec.action_converter import ActionConverter
from acot.control.blending import blend_chunks
from acot.control.chunk_executor import ChunkExecutor, get_replan_interval
from acot.control.clock import Clock
from acot.control.guards import ArmGuard, Guard, UnsafeMotionError
from acot.control.interpolation import interpolate_path
from acot.control.loop import ControlLoop, LoopResult
from acot.control.planner import Planner
from acot.types import Embodiment, Observation, Plan, Request

LATENCY_WINDOW_SIZE = 20
# A plan is stale once its age exceeds both this time and this multiple of the median latency.
STALE_PLAN_SECONDS, STALE_PLAN_LATENCY_FACTOR = 1.0, 3
# The planner times out after both this time and this multiple of the maximum warm-up latency.
PLAN_TIMEOUT_SECONDS, PLAN_TIMEOUT_LATENCY_FACTOR = 5.0, 10
STALL_SECONDS = 0.5  # A tick this late means that the process was suspended, or that the machine is swapping.


class LatencyTracker:
    """Recent planning latencies, and the limits derived from them. `latencies` is in seconds."""

    def __init__(
        self, latencies: Sequence[float], fps: float, horizon: int, replan_every: int | None = None
    ) -> None:
        self.fps, self.horizon, self.replan_every = fps, horizon, replan_every
        self.latency_ticks = deque(
            (max(1, math.ceil(latency * fps)) for latency in latencies), maxlen=LATENCY_WINDOW_SIZE
        )
        self.timeout_seconds = max(PLAN_TIMEOUT_SECONDS, PLAN_TIMEOUT_LATENCY_FACTOR * max(latencies))

    @property
    def overlap_steps(self) -> int:
        """The longest latency with which a plan arrives before the next one is due and the chunk ends."""
        replan_interval = self.replan_every or get_replan_interval(self.horizon)
        return min(replan_interval, self.horizon - replan_interval)

    @property
    def is_overlapping(self) -> bool:
        """Whether the median latency allows planning to overlap with motion."""
        return median(self.latency_ticks) <= self.overlap_steps

    @property
    def delay_steps(self) -> int:
        """`Request.delay`. An overestimate only delays the reaction, and an underestimate needs blending."""
        return min(max(self.latency_ticks), self.overlap_steps)

    @property
    def max_plan_age_seconds(self) -> float:
        return max(STALE_PLAN_SECONDS, STALE_PLAN_LATENCY_FACTOR * median(self.latency_ticks) / self.fps)


class RealTimeExecutor(ChunkExecutor):
    """Real-time chunking: time advances during planning, and each chunk continues the previous one."""

    always_reads_images = True

    def __init__(
        self,
        guard: Guard,
        embodiment: Embodiment,
        latency_tracker: LatencyTracker,
        clock: Clock,
        converter: ActionConverter | None = None,
    ) -> None:
        super().__init__(guard, latency_tracker.replan_every, converter)
        self.embodiment = converter.embodiment if converter else embodiment
        self.latency_tracker, self.clock = latency_tracker, clock
        self._tick_count, self._last_tick_time = 0, -math.inf
        self._request_tick, self._request_time, self._request_action_index = 0, 0.0, 0
        self._is_continuation = False  # Whether actions of the chunk remained at the last request
        self._is_at_rest = True  # The next plan's first action may be far from the current pose.

    @property
    def is_stalled(self) -> bool:
        """Whether the last tick is so long ago that the chunk is outdated."""
        return self.clock.get_time() - self._last_tick_time > STALL_SECONDS + 1 / self.latency_tracker.fps

    def begin_tick(self, state: np.ndarray) -> np.ndarray:
        now = self.clock.get_time()
        if self.is_stalled:
            self._handle_stall(state)
        elif self.pending_request and now - self._request_time > self.latency_tracker.timeout_seconds:
            raise UnsafeMotionError(
                f"No plan arrived within {self.latency_tracker.timeout_seconds:.3g} s, so the arm holds its "
                "pose. Check whether the policy's server or device is overloaded."
            )
        self._tick_count, self._last_tick_time = self._tick_count + 1, now
        return super().begin_tick(state)

    def create_request(self, observation: Observation, seed: int, samples: int) -> Request:
        if not self.latency_tracker.is_overlapping:
            self.chunk, self.executed_count = self.chunk[:0], 0
        self._request_tick, self._request_time = self._tick_count, self.clock.get_time()
        self._request_action_index = self.executed_count
        remaining_count = len(self.chunk) - self.executed_count
        self._is_continuation = remaining_count > 0
        # A policy conditioned on a prefix of deltas repeats their error, so they are blended instead.
        space = self.embodiment.action_space
        if not remaining_count or (space and space.is_motion):
            return super().create_request(observation, seed, samples)
        previous = Plan(self.chunk[None], np.arange(len(self.chunk)))
        delay = min(self.latency_tracker.delay_steps, remaining_count)
        self.pending_request = Request(observation, seed, samples, None, previous, self.executed_count, delay)
        return self.pending_request

    def receive_plan(self, plan: Plan) -> bool:
        self.decoder.validate_plan(plan)
        request, self.pending_request = self.pending_request, None
        assert request is not None
        elapsed_steps = self.executed_count - self._request_action_index
        age_seconds = self.clock.get_time() - self._request_time
        # The scene may change while the arm waits, and a stopped arm has left the previous chunk.
        is_stale = age_seconds > self.latency_tracker.max_plan_age_seconds or (
            self._is_at_rest and self._is_continuation
        )
        self.latency_tracker.latency_ticks.append(max(1, self._tick_count - self._request_tick))
        self.latency_tracker.horizon = len(plan.actions)
        if is_stale or elapsed_steps >= len(plan.actions):
            self.guard.events["stale"] += 1
            self._discard_chunk()
            return False
        chunk = plan.actions.astype(np.float64)
        if self._is_continuation:
            previous_chunk = self.chunk[self._request_action_index :]
            chunk = self._join_chunks(chunk, previous_chunk, request.delay, elapsed_steps)
        self.chunk, self.executed_count = chunk, elapsed_steps
        return self._start_chunk()

    def get_idle_action(self) -> np.ndarray:
        self.guard.events["starved"] += bool(self.pending_request and self._is_continuation)
        return super().get_idle_action()

    def _join_chunks(
        self, chunk: np.ndarray, previous_chunk: np.ndarray, delay: int, elapsed_steps: int
    ) -> np.ndarray:
        """Both chunks start at the same step. `elapsed_steps` actions were executed during planning."""
        has_prefix = 0 < delay <= len(chunk) and np.allclose(
            chunk[:delay], previous_chunk[:delay], 1e-5, 1e-6
        )
        if has_prefix and elapsed_steps <= delay:
            return chunk
        return blend_chunks(chunk[None], previous_chunk, elapsed_steps, self.embodiment)[0]

    def _start_chunk(self) -> bool:
        """Return whether the chunk that was just received will be executed."""
        self._is_at_rest = False
        return True

    def _handle_stall(self, state: np.ndarray) -> None:
        self.guard.events["stall"] += self._tick_count > 0
        self._discard_chunk()

    def _discard_chunk(self) -> None:
        self.chunk = self.chunk[:0]
        self.executed_count = self._request_action_index = 0
        self._is_at_rest = True


class AsyncChunkExecutor(RealTimeExecutor):
    """The executor for a real arm. It starts from any resting pose, with a slow move to the first action."""

    guard: ArmGuard

    def __init__(
        self,
        guard: ArmGuard,
        embodiment: Embodiment,
        latency_tracker: LatencyTracker,
        clock: Clock,
        converter: ActionConverter | None = None,
    ) -> None:
        super().__init__(guard, embodiment, latency_tracker, clock, converter)
        self._is_suppressed = False
        self._approach_path: deque[np.ndarray] = deque()

    @property
    def is_plan_due(self) -> bool:
        return super().is_plan_due and not self._approach_path

    def pop_action(self) -> np.ndarray | None:
        return None if self._approach_path else super().pop_action()

    def get_idle_action(self) -> np.ndarray:
        return self._approach_path.popleft() if self._approach_path else super().get_idle_action()

    def suppress_chunk(self) -> None:
        """Repeat the last command instead of the new chunk. The tick remains a step, so it is recorded."""
        self._is_suppressed = True
        self._approach_path.clear()

    def _decode_action(self, action: np.ndarray) -> np.ndarray:
        return self.guard.last_command if self._is_suppressed else super()._decode_action(action)

    def _is_beyond_one_step(self, action: np.ndarray) -> bool:
        distance = np.abs(self.guard.keep_gripper_commands(action) - self.guard.last_command)
        return bool((distance > self.guard.max_delta).any())

    def _start_chunk(self) -> bool:
        self._is_suppressed = False
        if self._is_continuation:
            return True
        # The arm waited for this plan, so there is no chunk to blend from.
        start_pose = self.decoder.get_start_pose(self.chunk)
        self._is_at_rest |= self._is_beyond_one_step(start_pose)
        return not self._is_at_rest or self._start_approach(start_pose)

    def _start_approach(self, start_pose: np.ndarray) -> bool:
        """Queue a slow move of the joints to the first action. Return False if the plan expires first."""
        path = interpolate_path(self.guard, self.guard.keep_gripper_commands(start_pose))
        self._is_at_rest = False
        if len(path) > 1:
            self.guard.events["approach"] += 1
            if len(path) / self.latency_tracker.fps > self.latency_tracker.max_plan_age_seconds:
                self._discard_chunk()
            self._approach_path.extend(path)
        return not self._is_at_rest

    def _handle_stall(self, state: np.ndarray) -> None:
        self.guard.reset(state)
        super()._handle_stall(state)

    def _discard_chunk(self) -> None:
        super()._discard_chunk()
        self._approach_path.clear()


def run_loop_async(loop: ControlLoop, planner: Planner) -> LoopResult:
    """Run `loop` to completion, without ever blocking on `planner`."""
    with closing(loop):  # If planning fails, the arm holds.
        submitted_request, plan = None, None
        try:
            while True:
                if (request := loop.send(plan)) is submitted_request:
                    plan = planner.poll()
                else:
                    planner.submit(submitted_request := request)
                    plan = None
        except StopIteration as stop:
            result: LoopResult = stop.value
            return result
