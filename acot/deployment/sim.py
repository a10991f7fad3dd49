"""Trials with video on the simulated arm. The simulation pauses during planning."""

import math
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from acot.action_space import ActionSpace
from acot.compatibility import create_converter, rename_cameras
from acot.compatibility.signature import Signature, get_signature
from acot.control.chunk_executor import ChunkExecutor
from acot.control.guards import Guard
from acot.control.loop import Tick, create_control_loop, run_loops
from acot.control.recorder import Recorder
from acot.control.signals import catch_motion_stop_signals
from acot.data.video import write_video
from acot.deployment.trials import DeploymentConfig, EndReason, ScoreTracker, Trial, validate_threshold
from acot.envs.built_in import create_env_for_instruction
from acot.envs.pick import PickEnv
from acot.envs.piper import EMBODIMENT, FPS, HOME, LIMITS, SimulatedPiper
from acot.envs.protocol import SceneSplit
from acot.envs.record import get_episode_path, lock_recording_directory
from acot.errors import ConfigError
from acot.evaluation.compatibility import validate_suite_compatibility
from acot.evaluation.config import validate_actions_per_chunk
from acot.monitoring.monitor import MONITOR_SAMPLE_COUNT
from acot.types import Plan, Policy, Request, ensure_policy
from acot.viz.simulation_video import SimulationVideo

MAX_TRIAL_SECONDS = 60  # The video is buffered in memory, at 10 MB per second.


@dataclass(frozen=True)
class SimulatedTrial(Trial):
    episode: Path
    video: Path
    objects: list[str]  # Names of the objects in the scene
    lifted: list[str]  # Names of the objects that are lifted at the end
    achieved: str  # A description of the final state


class SimulatedArm:
    """The built-in arm as an `Arm`. Its time advances by one tick with each command."""

    embodiment, limits, home = EMBODIMENT, LIMITS, HOME

    def __init__(self, scene: SimulatedPiper) -> None:
        self.state, self.images, self.send, self.hold = scene.state, scene.images, scene.step, scene.hold

    def enable(self) -> None:
        """A no-op, because the simulated arm is always powered."""

    def release(self) -> None:
        """A no-op, because the simulated arm is always powered."""


def run_simulated_trials(
    policy: Policy, config: DeploymentConfig, action_space: ActionSpace | None = None
) -> Iterator[SimulatedTrial]:
    """Each trial uses a new scene. `action_space` completes the one that the policy records."""
    if (config.max_seconds or 0) > MAX_TRIAL_SECONDS:
        raise ConfigError(
            f"--max-seconds must be at most {MAX_TRIAL_SECONDS} with --robot sim, got {config.max_seconds:g}."
        )
    with (
        lock_recording_directory(config.output_directory) as first_episode_index,
        catch_motion_stop_signals(is_real_arm=False) as stop_event,
    ):
        for trial_index in range(config.trial_count):
            episode_path = get_episode_path(config.output_directory, first_episode_index + trial_index)
            yield _run_trial(policy, config, trial_index, episode_path, stop_event, action_space)
            if stop_event.is_set():
                return


def run_in_simulator(policy: Policy, task: str, seed: int, episode: Path) -> SimulatedTrial:
    """Write `episode` and a video beside it, also when the run is interrupted or a guard stops it."""
    config = DeploymentConfig(task, episode.parent, seed=seed)
    with catch_motion_stop_signals(is_real_arm=False) as stop_event:
        return _run_trial(ensure_policy(policy), config, 0, episode, stop_event)


def _run_trial(
    policy: Policy,
    config: DeploymentConfig,
    trial_index: int,
    episode_path: Path,
    stop_event: threading.Event,
    action_space: ActionSpace | None = None,
) -> SimulatedTrial:
    scores = ScoreTracker(policy.monitor(config.actions_per_chunk))
    if config.hold_on_alarm:
        validate_threshold(scores.monitor)
    scene_seed = (SceneSplit.EVALUATION, config.seed, trial_index)
    env, video_path = create_env_for_instruction(config.task, scene_seed), episode_path.with_suffix(".mp4")
    signature = get_signature(policy).merge_action_space(action_space)
    cameras = validate_suite_compatibility(signature, "pick", EMBODIMENT, env.images())
    converter = create_converter(signature, Signature(EMBODIMENT, "suite", limits=env.limits))
    video = SimulationVideo(env, converter)

    def record_tick(tick: Tick) -> None:
        recorder.add(tick)
        video.add_frame(tick)

    def plan_batch(requests: Sequence[Request]) -> list[Plan]:
        plans = policy.plan_batch([rename_cameras(request, cameras) for request in requests])
        validate_actions_per_chunk(config.actions_per_chunk, len(plans[0].actions))
        return plans

    def get_end_reason() -> EndReason | None:
        if stop_event.is_set() or env.has_succeeded():
            return "interrupted" if stop_event.is_set() else "success"
        if env.has_failed():
            return "failure"
        return "alarm" if config.hold_on_alarm and scores.has_alarm else None

    loop = create_control_loop(
        env,
        seed=scene_seed,
        max_steps=math.ceil(round(config.max_seconds * FPS, 6)) if config.max_seconds else env.max_steps,
        samples=MONITOR_SAMPLE_COUNT if scores.monitor else 1,
        on_tick=record_tick,
        on_plan=scores.add,
        should_stop=lambda: bool(get_end_reason()),
        executor=ChunkExecutor(
            Guard(EMBODIMENT, env.limits, env.state()), config.actions_per_chunk, converter
        ),
    )
    recorder = Recorder(episode_path, (converter or env).embodiment, provenance=scores.provenance)
    success = None  # A trial that a signal or an error interrupts has no label.
    try:
        (loop_result,) = run_loops([loop], plan_batch)
        end_reason = get_end_reason() or "time"
        success = env.has_succeeded() if env.has_success_criterion and end_reason != "interrupted" else None
    finally:
        if recorder.save(success):
            write_video(video_path, video.frames, FPS)
    return SimulatedTrial(
        task=config.task,
        success=success,
        ended=end_reason,
        steps=loop_result.steps,
        guard_events=loop_result.guard_events,
        highest_score=scores.max_score,
        alarm_step=scores.alarm_step,
        episode=episode_path,
        video=video_path,
        objects=[scene_object.name for scene_object in env.objects],
        lifted=[scene_object.name for scene_object in env.find_lifted_objects()]
        if isinstance(env, PickEnv)
        else [],
        achieved=env.describe_outcome(),
    )
