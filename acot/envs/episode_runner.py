"""Runs a suite's episodes inside a worker. This module depends only on NumPy."""

import json
import re
import shlex
import sys
import traceback
from collections.abc import Callable, Generator, Sequence
from dataclasses import fields, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, cast

import numpy as np

from acot.control.chunk_executor import ChunkExecutor
from acot.control.guards import Guard, UnsafeMotionError, UnsafePlanError
from acot.control.loop import ControlLoop, LoopResult, Tick, create_control_loop, run_loops
from acot.envs.messages import (
    Command,
    EpisodeJob,
    EpisodeResult,
    Keyframe,
    RecordingResult,
    Reply,
    SuiteMetadata,
    SuiteSpec,
    WorkerFailure,
)
from acot.envs.options import validate_suite_options
from acot.envs.protocol import Scene, Suite, TaskEnv
from acot.errors import AcotError
from acot.registry import PluginError, load_plugin
from acot.types import Embodiment, Plan, Request

MAX_EXPERT_ATTEMPTS = 20
EXPERT_KEYFRAME_INTERVAL = 10  # Steps
EPISODE_ID_KEY = "episode_id"  # The key in a demonstration's provenance


class EpisodeRunner:
    """Handles each command with exactly one reply. `send_heartbeat` is called at every step."""

    def __init__(self, send_heartbeat: Callable[[], None] = lambda: None) -> None:
        self.send_heartbeat = send_heartbeat
        self.episodes: dict[int, Generator[Request, Plan | None, EpisodeResult]] = {}  # By env index

    def open_suite(self, suite_spec: SuiteSpec) -> Reply:
        try:
            self.suite = _create_suite(suite_spec)
            return SuiteMetadata(*(getattr(self.suite, field.name) for field in fields(SuiteMetadata)))
        except Exception as error:
            return _convert_exception(error)

    def handle_command(self, env_index: int, command: Command) -> Reply:
        try:
            if isinstance(command, Plan):
                return self.episodes[env_index].send(command)
            if command.mode == "record":
                return self._record_demonstration(command)
            if command.mode == "expert":
                return self._run_expert_episode(command)
            self.episodes[env_index] = self._run_policy_episode(command)
            return next(self.episodes[env_index])
        except StopIteration as stop:
            return stop.value if isinstance(stop.value, EpisodeResult) else _convert_exception(stop)
        except Exception as error:
            return _convert_exception(error)

    def _create_control_loop(
        self, env: TaskEnv, scene: Scene, executor: ChunkExecutor | None = None, **hooks: Any
    ) -> ControlLoop:
        def should_stop() -> bool:
            self.send_heartbeat()
            return env.has_failed()

        executor = executor or self._create_executor(env)
        return create_control_loop(
            env, seed=scene.seed, max_steps=env.max_steps, should_stop=should_stop, executor=executor, **hooks
        )

    def _create_executor(self, env: TaskEnv, job: EpisodeJob | None = None) -> ChunkExecutor:
        # Only `acot run` applies the workspace, so that scores and demonstrations stay comparable.
        guard = Guard(env.embodiment, replace(env.limits, workspace=None), env.state())
        replan_every = (job and job.replan_every) or self.suite.replan_every
        if not (job and job.policy_embodiment):
            return ChunkExecutor(guard, replan_every)
        from acot.codec.action_converter import ActionConverter  # It needs pydantic and MuJoCo.

        converter = ActionConverter(job.policy_embodiment, env.embodiment, env.limits, job.state_mean)
        return ChunkExecutor(guard, replan_every, converter)

    def _run_policy_episode(self, job: EpisodeJob) -> Generator[Request, Plan | None, EpisodeResult]:
        env = self.suite.start_episode(job.scene)
        executor = self._create_executor(env, job)
        plan_steps: list[int] = []
        try:
            result = yield from self._create_control_loop(
                env, job.scene, executor, on_plan=lambda step, _: plan_steps.append(step)
            )
        except UnsafePlanError as error:
            step_count = plan_steps[-1] + executor.executed_count if plan_steps else 0
            result = LoopResult(False, step_count, dict(executor.guard.events))
            return EpisodeResult(_build_outcome(env, result) | {"policy_fault": str(error)}, plan_steps)
        return EpisodeResult(_build_outcome(env, result), plan_steps)

    def _run_expert_episode(self, job: EpisodeJob) -> EpisodeResult:
        env = self.suite.start_episode(job.scene)
        state_only_env = _StateOnlyEnv(env, job.capture_keyframes)
        plans: dict[int, Plan] = {}  # By step
        loop = self._create_control_loop(cast(TaskEnv, state_only_env), job.scene, on_plan=plans.__setitem__)
        (result,) = run_loops([loop], env.create_expert().plan_batch)
        outcome = _build_outcome(env, result)
        if result.success:
            return EpisodeResult(outcome, list(plans))
        return EpisodeResult(outcome, list(plans), list(plans.values()), state_only_env.keyframes)

    def _record_demonstration(self, job: EpisodeJob) -> RecordingResult:
        for attempt_index in range(MAX_EXPERT_ATTEMPTS):
            scene = replace(job.scene, seed=(*job.scene.seed, attempt_index))
            env = self.suite.start_episode(scene)
            ticks: list[Tick] = []
            loop = self._create_control_loop(env, scene, on_tick=ticks.append)
            (result,) = run_loops([loop], env.create_expert().plan_batch)
            if result.success and ticks:
                if job.output_path:
                    save_demonstration(Path(job.output_path), env.embodiment, ticks, scene)
                return RecordingResult(attempt_index, env.embodiment, () if job.output_path else ticks)
        raise AcotError(
            f"The scripted expert failed the task '{scene.task}' in {MAX_EXPERT_ATTEMPTS} consecutive scenes."
        )


class _StateOnlyEnv:
    """Wraps an env to skip rendering, which dominates the cost and which the expert does not need."""

    def __init__(self, env: TaskEnv, capture_keyframes: bool) -> None:
        self.env, self.capture_keyframes = env, capture_keyframes
        self.step_count = 0
        self.keyframes: list[Keyframe] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def images(self) -> dict[str, np.ndarray]:
        return {}

    def step(self, command: np.ndarray) -> None:
        if self.capture_keyframes and self.step_count % EXPERT_KEYFRAME_INTERVAL == 0:
            self.keyframes.append((self.step_count, self.env.images()))
        self.env.step(command)
        self.step_count += 1


def _create_suite(spec: SuiteSpec) -> Suite:
    description, options = spec.plugin_description, json.loads(spec.options_json)
    constructor = load_plugin(spec.target, description) if description else resolve_name(spec.target)
    if not callable(constructor):
        raise PluginError(f"{description} must be a Suite class, got {constructor!r:.80}.")
    validate_suite_options(spec.name, constructor, options)
    return constructor(spec.name, spec.step_limits, **options)


def _build_outcome(env: TaskEnv, result: LoopResult) -> dict[str, Any]:
    scores = {name: float(value) for name, value in env.compute_scores().items()}
    if not np.isfinite(list(scores.values())).all():
        raise ValueError(f"compute_scores must return finite values, got {scores}")
    return {
        "instruction": str(env.instruction),
        "success": bool(result.success),
        "steps": result.steps,
        "happened": env.describe_outcome(),  # The stored key of the outcome description
        "guard_events": result.guard_events,
    } | ({"scores": scores} if scores else {})


def save_demonstration(path: Path, embodiment: Embodiment, ticks: Sequence[Tick], scene: Scene) -> None:
    from acot.control.recorder import save_ticks  # It needs h5py, which a --python environment may lack.

    provenance = {EPISODE_ID_KEY: scene.episode_id}
    try:
        save_ticks(path, embodiment, list(ticks), success=True, with_plans=False, provenance=provenance)
    except (OSError, RuntimeError) as error:  # h5py raises either for a full disk.
        raise AcotError(f"{path}: cannot be written ({str(error)[:120]}).") from None


def _convert_exception(error: Exception) -> WorkerFailure:
    """An UnsafeMotionError means that the simulator's state is invalid, so it is not a setup error."""
    pip = f"{shlex.quote(sys.executable)} -m pip"  # The `pip` on PATH may belong to a different environment.
    if isinstance(error, AcotError) and not isinstance(error, UnsafeMotionError):
        return WorkerFailure(re.sub(r"(?<=[Rr]un: )pip\b", lambda _: pip, str(error)), is_setup_error=True)
    if isinstance(error, ImportError):
        hint = f"Install the missing package with: {pip} install"
        if "cannot open shared object file" in str(error):  # robosuite imports OpenCV, which links to these.
            hint = "Install the library. On Ubuntu or Debian, try: sudo apt-get install libgl1 libglib2.0-0"
        cause = f"The simulator cannot be imported ({str(error)[:300]}). {hint}"
        return WorkerFailure(cause, is_setup_error=True)
    details = "".join(traceback.format_tb(error.__traceback__))
    return WorkerFailure(f"{type(error).__name__}: {error}", details)
