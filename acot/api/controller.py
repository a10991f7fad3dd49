"""`acot.Controller`. Shapes: S state dimensions, A action dimensions."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np

from acot.api.loading import PolicyArgument, load
from acot.codec.images import parse_image
from acot.compatibility import create_converter, rename_cameras, validate_compatibility
from acot.compatibility.signature import Signature, get_signature
from acot.control.arm import Arm
from acot.control.async_executor import AsyncChunkExecutor, LatencyTracker, RealTimeExecutor
from acot.control.chunk_executor import ChunkExecutor
from acot.control.clock import RealClock
from acot.control.guards import MAX_START_DISTANCE_DEGREES, ArmGuard, Guard
from acot.control.planner import ThreadPlanner
from acot.errors import AcotError, ConfigError
from acot.policies.validation import add_plan_validation, parse_array, validate_observation_types
from acot.types import Embodiment, Env, Limits, Observation, Plan, Request, compute_gripper_mask
from acot.utils.arguments import parse_integer, validate_type


class Controller:
    """Turns a policy's chunks into one action per control step, for a control loop of your own.

    It replans after half a chunk, and its actions depend only on the seed and the observations. With
    `real_time`, a background thread plans while the current chunk is executed, and each chunk continues the
    previous one. A controller serves one robot, and one thread at a time.

    Args:
        policy: Anything that `acot.load` opens, or a loaded or custom policy.
        arm: An arm from `acot.robots.connect`, or any object with `embodiment` and `limits`. Observations are
            then the arm's, and actions are converted to its joint positions and pass the guards. The
            controller never reads or commands the arm itself.
        seed: Seed of the sampling noise: an integer, or a sequence of them.
        actions_per_chunk: Actions to execute between plans. None is half a chunk.
        real_time: Whether to plan in the background. Call `select_action` at the policy's control frequency.

    Attributes:
        embodiment: The cameras, state, actions and control frequency of `select_action`.
        plan: The plan that is being executed, or None before the first.

    Raises:
        AcotError: An argument is invalid, or the policy cannot be loaded or cannot drive the arm.
    """

    def __init__(
        self,
        policy: PolicyArgument,
        *,
        arm: Arm | Env | None = None,
        seed: int | Sequence[int] = 0,
        actions_per_chunk: int | None = None,
        real_time: bool = False,
    ) -> None:
        self._seed = _parse_seed(seed)
        validate_type("real_time", real_time, bool, "True or False")
        if actions_per_chunk is not None:
            actions_per_chunk = parse_integer("actions_per_chunk", actions_per_chunk, 1)
        self._actions_per_chunk, self._clock, self._is_closed = actions_per_chunk, RealClock(), False
        with ExitStack() as stack:
            if isinstance(policy, str | os.PathLike):
                policy = load(policy, embodiment=getattr(arm, "embodiment", None), real_time=real_time)
                stack.enter_context(closing(policy))
            self._policy = add_plan_validation(policy)
            signature = get_signature(self._policy)
            self._arm = None if arm is None else _ArmBinding(signature, arm, real_time)
            self.embodiment = self._arm.embodiment if self._arm else self._policy.embodiment
            self._planner: ThreadPlanner | None = None
            if real_time:
                if not self.embodiment.fps:
                    raise ConfigError(
                        "real_time=True requires the policy's control frequency. Train it with data.fps."
                    )
                self._policy.warm_up()
                self._planner = stack.enter_context(closing(ThreadPlanner(self._policy)))
            self._resources = stack.pop_all()
        self._hold_mask, self._earliest_time = _compute_hold_mask(signature), -np.inf
        self.reset()

    def __enter__(self) -> "Controller":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reset(self, seed: int | Sequence[int] | None = None) -> None:
        """Discard the queued actions and restart the noise. Call it before each episode.

        Args:
            seed: The seed of this episode. None is the constructor's.
        """
        self._rng = np.random.default_rng(self._seed if seed is None else _parse_seed(seed))
        self._executor: ChunkExecutor | None = None
        self._guard: Guard | None = None
        self._instruction = ""
        self.plan: Plan | None = None

    def select_action(self, observation: Observation) -> np.ndarray:
        """Return the next action, and plan if a plan is due.

        In real time, only the first call after `reset` waits for a plan. While a later plan is late, the
        action holds the pose: positions repeat, and deltas and velocities are zero. Without `arm`, a call
        also waits after a pause of 0.5 s, and for a late plan if the action type is unknown. With an
        `arm` that is hardware or runs in real time, early calls are slowed to the control frequency.

        Args:
            observation: The current observation. A new instruction discards the queued actions, or in real
                time applies from the next plan.

        Returns:
            One action [A], as the arm's guarded joint positions. Without `arm`, the policy's own, unclipped.

        Raises:
            AcotError: The observation is invalid, a guard rejects the plan or the state, or no plan arrives.
                The caller must then stop the arm.
        """
        if self._is_closed:
            raise AcotError("The controller is closed. Create a new one.")
        validate_observation_types(observation)
        reads_images = observation.images or self.needs_images or observation.instruction != self._instruction
        images = {name: parse_image(observation, name) for name in self.embodiment.cameras if reads_images}
        state = parse_array("state", observation.state, (self.embodiment.state_dim,))
        observation = Observation(images, state, observation.instruction)
        if self._arm:
            observation = rename_cameras(Request(observation), self._arm.cameras).observation
        guard = self._guard = self._guard or self._create_guard(observation.state)
        # The executor is restored only on success, so that the call after an error starts with a new plan.
        executor, self._executor = self._executor, None
        action = None
        if executor and not self._is_outdated(executor, observation):
            action = self._advance_executor(executor, observation)
        if executor is None or action is None:
            executor = self._start_executor(guard, observation)
            action = self._pop_action(executor)
        assert action is not None
        self._executor, self._instruction, self._last_action = executor, observation.instruction, action
        if isinstance(guard, ArmGuard):
            self._limit_call_rate(1 / guard.fps)
        if self._arm:
            return guard.limit_action(action).copy()
        assert self.plan
        return action.astype(np.result_type(self.plan.actions, np.float32))

    @property
    def needs_images(self) -> bool:
        """If False, the next observation may have no images, unless its instruction is new."""
        return bool(self._planner) or not self._executor or self._executor.is_plan_due

    @property
    def guard_events(self) -> dict[str, int]:
        """How often each guard intervened since `reset`."""
        return dict(+self._guard.events) if self._guard else {}

    def close(self) -> None:
        """Stop the background thread, and close the policy if the controller loaded it."""
        self._is_closed = True
        self._resources.close()

    def _create_guard(self, state: np.ndarray) -> Guard:
        if self._arm:
            return self._arm.create_guard(state)
        infinity = np.full(self.embodiment.action_dim, np.inf)
        return Guard(self.embodiment, Limits(-infinity, infinity, infinity), state)

    def _limit_call_rate(self, period_seconds: float) -> None:
        """Speed limits apply per call. A caller that keeps the period, to within half of it, never waits."""
        self._clock.sleep(self._earliest_time - self._clock.get_time())
        self._earliest_time = max(
            self._earliest_time + period_seconds, self._clock.get_time() + period_seconds / 2
        )

    def _is_outdated(self, executor: ChunkExecutor, observation: Observation) -> bool:
        if isinstance(executor, RealTimeExecutor):
            return executor.is_stalled and not self._arm  # An arm's executor resumes from the measured pose.
        return observation.instruction != self._instruction

    def _start_executor(self, guard: Guard, observation: Observation) -> ChunkExecutor:
        """Wait for a plan, and return a new executor at its first action."""
        converter = self._arm.converter if self._arm else None
        executor = ChunkExecutor(guard, self._actions_per_chunk, converter)
        request = self._create_request(executor, observation, executor.begin_tick(observation.state))
        if not self._planner:
            self._receive_plan(executor, self._policy.plan_batch([request])[0])
            return executor
        self._planner.submit(request)
        executor.receive_plan(plan := self._planner.wait_for_plan())
        # The real-time executor starts now, or it would take the wait for a stall and the plan for stale.
        assert self.embodiment.fps
        tracker = LatencyTracker(
            self._planner.latencies[-1:], self.embodiment.fps, len(plan.actions), self._actions_per_chunk
        )
        executor = (
            AsyncChunkExecutor(guard, self.embodiment, tracker, self._clock, converter)
            if isinstance(guard, ArmGuard)
            else RealTimeExecutor(guard, self.embodiment, tracker, self._clock)
        )
        executor.begin_tick(observation.state)
        executor.create_request(request.observation, request.seed, request.samples)
        self._receive_plan(executor, plan)
        return executor

    def _advance_executor(self, executor: ChunkExecutor, observation: Observation) -> np.ndarray | None:
        policy_state = executor.begin_tick(observation.state)
        if self._planner and executor.pending_request and (plan := self._planner.poll()):
            self._receive_plan(executor, plan)
        if executor.is_plan_due:
            request = self._create_request(executor, observation, policy_state)
            if self._planner:
                self._planner.submit(request)
            else:
                self._receive_plan(executor, self._policy.plan_batch([request])[0])
        return self._pop_action(executor)

    def _create_request(
        self, executor: ChunkExecutor, observation: Observation, state: np.ndarray
    ) -> Request:
        # The caller may reuse its buffers while the background thread reads them.
        images = {camera: image.copy() for camera, image in observation.images.items()}
        seed = int(self._rng.integers(2**63))  # As in `create_control_loop`, so that both give equal plans
        return executor.create_request(Observation(images, state.copy(), observation.instruction), seed, 1)

    def _pop_action(self, executor: ChunkExecutor) -> np.ndarray | None:
        """The next action, or one that holds the pose. None if there is neither."""
        if (action := executor.pop_action()) is not None:
            return action
        idle_action = executor.get_idle_action()  # It also counts the event.
        if self._arm:
            return idle_action
        return None if self._hold_mask is None else np.where(self._hold_mask, self._last_action, 0)

    def _receive_plan(self, executor: ChunkExecutor, plan: Plan) -> None:
        if executor.receive_plan(plan):
            self.plan = plan
        if (self._actions_per_chunk or 0) > len(plan.actions):
            raise ConfigError(
                f"actions_per_chunk must be at most the chunk's length, {len(plan.actions)}, "
                f"got {self._actions_per_chunk}."
            )


class _ArmBinding:
    """The result of the compatibility check between a policy and an arm."""

    def __init__(self, policy: Signature, arm: Arm | Env, real_time: bool) -> None:
        validate_type("arm.embodiment", getattr(arm, "embodiment", None), Embodiment, "an acot.Embodiment")
        validate_type("arm.limits", getattr(arm, "limits", None), Limits, "an acot.Limits")
        declared_metadata = getattr(getattr(arm, "profile", None), "declared_metadata", None)
        signature = Signature(arm.embodiment, "arm", limits=arm.limits, declared_metadata=declared_metadata)
        self.cameras = validate_compatibility(policy, signature, "The policy cannot drive this arm")
        self.converter = create_converter(policy, signature)
        self.embodiment, self.limits = (
            replace(arm.embodiment, cameras=tuple(self.cameras.values())),
            arm.limits,
        )
        self._is_hardware = real_time or hasattr(arm, "enable")
        self._has_action_statistics = policy.actions is not None

    def create_guard(self, state: np.ndarray) -> Guard:
        """The guard of `acot run` for hardware, and that of `acot eval` for a simulator."""
        if not self._is_hardware:
            return Guard(self.embodiment, self.limits, state)
        guard = ArmGuard(self.embodiment, self.limits, state)
        guard.max_start_distance_degrees = MAX_START_DISTANCE_DEGREES * (
            2 if self._has_action_statistics else 1
        )
        return guard


def _parse_seed(seed: int | Sequence[int]) -> list[int]:
    return [parse_integer("seed", value, 0) for value in (seed if isinstance(seed, list | tuple) else [seed])]


def _compute_hold_mask(signature: Signature) -> np.ndarray | None:
    """To hold the pose, these dimensions [A] repeat and the others are zero. None if that is not known."""
    embodiment, gripper_mask = signature.embodiment, compute_gripper_mask(signature.embodiment)
    types = np.array([signature.get_action_type(index) for index in range(embodiment.action_dim)])
    rotation = embodiment.action_space and embodiment.action_space.rotation
    is_zero_invalid = "motion" in types and str(rotation).startswith(("quaternion", "6d"))
    if is_zero_invalid or "unknown" in types[~gripper_mask]:
        return None
    return gripper_mask | (types == "position")
