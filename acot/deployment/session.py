"""Trials on a real arm, controlled by an operator's commands."""

import gc
import logging
import sys
import warnings
from collections.abc import Collection
from operator import methodcaller
from pathlib import Path
from typing import cast

import numpy as np

from acot.control.async_executor import AsyncChunkExecutor, run_loop_async
from acot.control.guards import MAX_START_DISTANCE_DEGREES, ArmGuard, UnsafeMotionError
from acot.control.interpolation import move_to_pose
from acot.control.loop import create_control_loop
from acot.control.rate_limited_arm import RateLimitedArm
from acot.control.recorder import Recorder
from acot.deployment.operator import Operator
from acot.deployment.preflight import PreflightResult
from acot.deployment.trials import (
    DeploymentConfig,
    DeploymentResult,
    EndReason,
    ScoreTracker,
    SessionStatistics,
    Trial,
)
from acot.envs.record import get_episode_path
from acot.errors import HOME_HINT, AcotError
from acot.types import Plan

logger = logging.getLogger(__name__)

DEFAULT_TRIAL_SECONDS, DEFAULT_DRY_RUN_SECONDS = 60.0, 5.0
GUARD_EVENT_NAMES = (
    "range",
    "speed",
    "workspace",
    "unreachable",
    "singularity",
    "approach",
    "starved",
    "stale",
    "stall",
)
EXIT_COMMANDS = ("quit", "interrupted")
SUCCESS_LABELS = {"success": True, "failure": False, "skip": None}


class Session:
    """With `prompt_for_label`, the operator is asked to label a trial that reached its time limit.

    The session logs from the control loop, so the caller must use a log handler that does not block.
    """

    def __init__(
        self,
        preflight: PreflightResult,
        config: DeploymentConfig,
        operator: Operator,
        *,
        prompt_for_label: bool,
    ) -> None:
        self.preflight, self.config = preflight, config
        self.operator, self.status = operator, operator.status
        self.prompt_for_label = prompt_for_label and operator.is_attended
        self.max_seconds = config.max_seconds or (
            DEFAULT_DRY_RUN_SECONDS if config.dry_run else DEFAULT_TRIAL_SECONDS
        )
        self.env = RateLimitedArm(preflight.arm, config.task, preflight.clock)
        self.guard = ArmGuard(self.env.embodiment, self.env.limits, self.env.state())
        self.trials: list[Trial] = []
        self._stop_reason: str | None = None  # Why the last motion stopped
        self._is_overlapping = preflight.latency_tracker.is_overlapping

    def run(self, first_episode_index: int) -> DeploymentResult:
        """Enable the arm and run the trials. A guard's error ends them, and is part of the result."""
        error = None
        gc.freeze()  # A full garbage collection would take longer than a tick.
        try:
            if self.operator.poll_command() not in EXIT_COMMANDS:
                self.preflight.arm.enable()
                self._run_trials(first_episode_index)
        except BaseException as exception:
            self.env.hold()
            if not isinstance(exception, AcotError | OSError):
                raise
            error = str(exception)
        finally:
            gc.unfreeze()
        latencies_ms = np.array(self.preflight.planner.latencies or [self.preflight.latency_seconds]) * 1000
        statistics = SessionStatistics(
            dry_run=self.config.dry_run,
            overlapped=self._is_overlapping,
            samples=self.preflight.sample_count,
            late_ticks=self.env.late_tick_count,
            median_latency_ms=float(np.median(latencies_ms)),
            max_latency_ms=float(latencies_ms.max()),
        )
        return DeploymentResult(self.trials, error, self.operator.poll_command() == "interrupted", statistics)

    def _run_trials(self, first_episode_index: int) -> None:
        for trial_index in range(self.config.trial_count):
            if trial_index and self.operator.is_attended:
                # Discard keys pressed during saving: they could start the arm while the scene is being reset.
                while (command := self.operator.poll_command()) and command not in EXIT_COMMANDS:
                    pass
                logger.info("Set up the scene, then press r for trial %d, or q to quit.", trial_index + 1)
                if self._wait_for_command(command, ("run", *EXIT_COMMANDS), "waiting") != "run":
                    return
            path = get_episode_path(self.config.output_directory, first_episode_index + trial_index)
            # Without an operator, an alarm ends the session.
            if self._run_trial(trial_index, path) in (*EXIT_COMMANDS, "alarm"):
                return

    def _run_trial(self, trial_index: int, path: Path) -> str:
        """Run one trial and save it, however it ends. Return the last command, or the end reason."""
        scores, events = ScoreTracker(self.preflight.monitor), self.guard.events
        events.clear()
        events.update(dict.fromkeys(GUARD_EVENT_NAMES, 0))
        self.status.trial_number, self.status.elapsed_seconds = trial_index + 1, 0
        self.status.guard_events = events
        end_reason = command = "error"
        recorder = Recorder(
            path, (self.preflight.converter or self.env).embodiment, provenance=scores.provenance
        )
        try:
            end_reason = command = self._run_until_trial_end(trial_index, recorder, scores)
            if end_reason == "time" and self.prompt_for_label:
                logger.info("Time limit reached. Press s for success, f for failure, or x for no label.")
                command = self._wait_for_command("pause", (*SUCCESS_LABELS, *EXIT_COMMANDS), "waiting")
        finally:
            self.status.phase, success, episode_path = "saving", SUCCESS_LABELS.get(command), None
            try:
                if self.config.dry_run:
                    recorder.discard_episode()
                else:
                    episode_path = recorder.save(success)
            finally:
                trial = Trial(
                    task=self.env.instruction,
                    success=success,
                    ended=cast(EndReason, end_reason),
                    steps=recorder.frame_count,
                    guard_events=dict(events),
                    highest_score=scores.max_score,
                    alarm_step=scores.alarm_step,
                    episode=episode_path,
                )
                self.trials.append(trial)
                if clipping := self.guard.pop_clipping_warning():
                    logger.warning("%s", clipping)
                if (held_count := events["unreachable"] + events["singularity"]) > trial.steps / 2:
                    logger.warning(
                        "The arm held its pose for %d of %d steps, because the targets were unreachable or "
                        "at a singularity. Check the action space. %s",
                        held_count,
                        trial.steps,
                        HOME_HINT,
                    )
        if self.config.trial_count > 1:
            logger.info("Trial %d: %s.", trial_index + 1, command if success is not None else "no label")
        return command

    def _run_until_trial_end(self, trial_index: int, recorder: Recorder, scores: ScoreTracker) -> str:
        """Move to the home pose, then run the policy until the trial ends. Return the end reason."""
        is_at_home = False
        while True:
            if is_at_home := is_at_home or self._move_home():
                self._run_policy(trial_index, recorder, scores)
            command = self._stop_reason or "pause"
            if command == "alarm" and self.operator.is_attended:
                logger.info("The monitor raised an alarm, so the arm holds its pose. Press r to resume.")
            elif command in ("alarm", "time"):
                return command
            command = self._wait_for_command(command, ("run", *SUCCESS_LABELS, *EXIT_COMMANDS), "paused")
            if command != "run":
                return command

    def _run_policy(self, trial_index: int, recorder: Recorder, scores: ScoreTracker) -> None:
        preflight, status, first_step = self.preflight, self.status, recorder.frame_count
        start_time = preflight.clock.get_time() - status.elapsed_seconds
        executor = AsyncChunkExecutor(
            self.guard, self.env.embodiment, preflight.latency_tracker, preflight.clock, preflight.converter
        )
        scores.reset_monitor()
        # The limit also applies after a pause. It is doubled if statistics confirm absolute positions.
        self.guard.max_start_distance_degrees = (
            2 * MAX_START_DISTANCE_DEGREES if preflight.has_action_statistics else MAX_START_DISTANCE_DEGREES
        )
        status.phase, status.assessment = "dry run" if self.config.dry_run else "running", None

        def handle_plan(step: int, plan: Plan) -> None:
            scores.add(first_step + step, plan)
            if self.config.hold_on_alarm and scores.has_alarm:
                executor.suppress_chunk()
            status.latency_seconds = preflight.planner.latencies[-1]
            status.assessment = scores.latest_assessment
            if self._is_overlapping != preflight.latency_tracker.is_overlapping:
                self._is_overlapping = preflight.latency_tracker.is_overlapping
                if self._is_overlapping:
                    logger.info("Planning overlaps with motion again.")
                else:
                    logger.info(
                        "Planning is now too slow to overlap with motion, so the arm pauses for each plan."
                    )

        def should_stop() -> bool:
            status.elapsed_seconds = preflight.clock.get_time() - start_time
            if not self._poll_stop_command():
                if self.config.hold_on_alarm and scores.has_alarm:
                    self._stop_reason = "alarm"
                elif status.elapsed_seconds >= self.max_seconds:
                    self._stop_reason = "time"
            return bool(self._stop_reason)

        loop = create_control_loop(
            self.env,
            seed=(self.config.seed, trial_index, first_step),
            max_steps=sys.maxsize,
            samples=preflight.sample_count,
            on_tick=recorder.add,
            on_plan=handle_plan,
            should_stop=should_stop,
            executor=executor,
        )
        run_loop_async(loop, preflight.planner)

    def _poll_stop_command(self) -> bool:
        """Called once per tick of motion."""
        self.status.command_count += 1
        command = self.operator.poll_command()
        self._stop_reason = None if command == "run" else command
        return bool(self._stop_reason)

    def _move_home(self) -> bool:
        def should_stop() -> bool:
            self.env.images()  # Raises on a camera fault, which must stop this motion too.
            return self._poll_stop_command()

        self.status.phase = "homing"
        return move_to_pose(self.env, self.preflight.arm.home, should_stop, self.guard)

    def _wait_for_command(self, command: str | None, expected_commands: Collection[str], phase: str) -> str:
        """Hold the pose, and handle `command` and later commands until one is in `expected_commands`."""
        while command is None or command not in expected_commands:
            if command == "home":
                command = None if self._move_home() else self._stop_reason
                continue
            self.status.phase = phase
            if command == "instruct":
                self._change_instruction()
            self.env.state()  # Reports a fault immediately, instead of when motion resumes.
            self.preflight.clock.sleep(self.env.period_seconds)
            command = self.operator.poll_command()
        return command

    def _change_instruction(self) -> None:
        if instruction := self.operator.read_instruction():
            with warnings.catch_warnings(record=True) as caught_warnings:
                warnings.simplefilter("always")
                try:
                    self.preflight.planner.call_with_policy(
                        methodcaller("check_instruction", instruction),
                        self.preflight.latency_tracker.timeout_seconds,
                    )
                    self.env.instruction = instruction
                except UnsafeMotionError:
                    raise
                except AcotError as error:
                    logger.error("%s", error)
            for warning in caught_warnings:
                logger.warning("%s", warning.message)
        logger.info("The instruction is '%s'. Press r to resume.", self.env.instruction)
