"""Rolls out a policy, or the scripted expert, in a simulator pool."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np
import simplejpeg

from acot.compatibility import rename_cameras
from acot.compatibility.signature import get_signature
from acot.envs.messages import EpisodeJob, EpisodeResult, JobMode, WorkerFailure
from acot.envs.pool import Attempt, SimulatorPool, format_failure
from acot.envs.protocol import Scene
from acot.errors import AcotError
from acot.evaluation.callbacks import Rollout
from acot.evaluation.compatibility import validate_suite_compatibility
from acot.evaluation.config import validate_actions_per_chunk
from acot.evaluation.summary import Outcome
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT, Monitor
from acot.types import Plan, Policy, ProgressCallback, Request, ignore_progress

MAX_CONSECUTIVE_ERRORS = 5
JPEG_QUALITY = 90


def run_episodes(
    pool: SimulatorPool,
    policy: Policy | None,
    scenes: Sequence[Scene],
    progress: ProgressCallback = ignore_progress,
    *,
    use_monitor: bool = False,
    needs_keyframes: Callable[[int], bool] = lambda episode_id: False,
    prior_error_count: int = 0,
) -> Iterator[Rollout]:
    """Yield each episode as it ends. Raise after MAX_CONSECUTIVE_ERRORS simulator errors.

    `prior_error_count` is added to that limit, so that retried errors do not abort a resumed evaluation.
    """

    def should_capture(scene: Scene) -> bool:
        return not pool.is_built_in and needs_keyframes(scene.episode_id)

    planner = None if policy is None else _BatchPlanner(policy, pool, use_monitor, should_capture)
    mode: JobMode = "policy" if planner else "expert"
    jobs = [
        EpisodeJob(scene, mode, capture_keyframes=should_capture(scene), replan_every=pool.replan_every)
        for scene in scenes
    ]
    if (
        policy is not None
        and pool.is_built_in
        and (signature := get_signature(policy)).embodiment.action_space
    ):
        state_mean = tuple(signature.state.mean) if signature.state else None
        jobs = [replace(job, policy_embodiment=signature.embodiment, state_mean=state_mean) for job in jobs]
    task_groups = {task.name: dict(task.groups) for task in pool.metadata.tasks}
    success_count = error_count = 0
    error_tasks: list[str] = []  # The task of each error since the last episode without one
    progress("Evaluating", 0, len(jobs), "")
    results = pool.run_jobs(jobs, planner.plan_attempts if planner else None)
    for completed_count, (attempt, result) in enumerate(results, 1):
        scene = attempt.job.scene
        outcome = Outcome(episode=scene.episode_id, task=scene.task)
        if task_groups[scene.task]:
            outcome["groups"] = task_groups[scene.task]
        if isinstance(result, WorkerFailure):
            error_count += 1
            error_tasks.append(scene.task)
            outcome.update({"success": None, "error": format_failure(result)})
            yield Rollout(pool.suite_name, scene, outcome)
            # Once an episode has run, each task counts once, so one broken task does not stop the others.
            consecutive_count = len(error_tasks if error_count == completed_count else set(error_tasks))
            if consecutive_count >= MAX_CONSECUTIVE_ERRORS + prior_error_count:
                raise AcotError(
                    f"The simulator failed in {len(error_tasks)} consecutive episodes. Check its "
                    f"installation. Last error, in task '{scene.task}': {outcome['error']}"
                )
        else:
            assert isinstance(result, EpisodeResult)
            success_count += result.outcome["success"]
            error_tasks = []
            outcome.update(cast(Outcome, result.outcome))
            if use_monitor and policy is not None:
                monitor = create_monitor(policy, pool.replan_every)
                timed_plans = zip(result.plan_steps, attempt.plans, strict=False)
                outcome["plans"] = [asdict(monitor.assess(step, plan)) for step, plan in timed_plans]
            keyframes = [(step, _encode_images(images)) for step, images in result.keyframes]
            keyframes += zip(result.plan_steps, attempt.encoded_images, strict=False)
            plans = attempt.plans or result.plans
            yield Rollout(
                pool.suite_name,
                scene,
                outcome,
                plans,
                keyframes,
                attempt.job.policy_embodiment,
                pool.replan_every,
            )
        status = f"{success_count} succeeded" + (f", {error_count} errors" if error_count else "")
        progress("Evaluating", completed_count, len(jobs), status)


def create_monitor(policy: Policy, replan_every: int | None) -> Monitor:
    """`policy.monitor`, for callers that cannot proceed without a monitor."""
    if (monitor := policy.monitor(replan_every)) is None:
        raise AcotError("The monitor requires the action scale, which this policy or server does not report.")
    return monitor


class _BatchPlanner:
    """Answers the pool's pending requests with one policy batch."""

    def __init__(
        self, policy: Policy, pool: SimulatorPool, use_monitor: bool, should_capture: Callable[[Scene], bool]
    ) -> None:
        self.policy, self.pool = policy, pool
        self.use_monitor, self.should_capture = use_monitor, should_capture
        self.camera_mapping = self._validate_compatibility()
        self.has_validated_images = False

    def plan_attempts(self, attempts: list[Attempt]) -> list[Plan]:
        requests = []
        for attempt in attempts:
            assert attempt.request
            if not self.has_validated_images:  # Detects rotated cameras
                self._validate_compatibility(attempt.request.observation.images)
                self.has_validated_images = True
            requests.append(request := rename_cameras(attempt.request, self.camera_mapping))
            images = request.observation.images if self.should_capture(attempt.job.scene) else {}
            attempt.encoded_images.append(_encode_images(images))
        plans = (
            _plan_with_samples(self.policy, requests)
            if self.use_monitor
            else self.policy.plan_batch(requests)
        )
        # Only a plan reveals the chunk length of a custom policy or an openpi server.
        validate_actions_per_chunk(self.pool.config.actions_per_chunk, len(plans[0].action_steps))
        return plans

    def _validate_compatibility(self, images: Mapping[str, np.ndarray] | None = None) -> dict[str, str]:
        embodiment = self.pool.metadata.embodiment
        return validate_suite_compatibility(
            get_signature(self.policy), self.pool.suite_name, embodiment, images
        )


def _encode_images(images: Mapping[str, np.ndarray]) -> dict[str, bytes]:
    return {
        camera: simplejpeg.encode_jpeg(np.ascontiguousarray(image), JPEG_QUALITY)
        for camera, image in images.items()
    }


def _plan_with_samples(policy: Policy, requests: Sequence[Request]) -> list[Plan]:
    """The monitor's samples use a separate batch, so that the executed actions round the same way."""

    def concatenate_samples(executed: Any, samples: Any) -> Any:
        return None if executed is None else np.concatenate([executed, samples[1:]])

    sampled_plans = policy.plan_batch(
        [replace(request, samples=MONITOR_SAMPLE_COUNT) for request in requests]
    )
    return [
        replace(
            sampled,
            action_samples=concatenate_samples(executed.action_samples, sampled.action_samples),
            reference_samples=concatenate_samples(executed.reference_samples, sampled.reference_samples),
        )
        for executed, sampled in zip(policy.plan_batch(requests), sampled_plans, strict=True)
    ]
