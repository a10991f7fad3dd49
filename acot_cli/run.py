"""acot run"""

from __future__ import annotations

import logging
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from acot_cli.options import CHECKPOINT_HELP, ActionsPerChunk, Device, FlowSteps, Overrides, Precision, Seed
from acot_cli.output import JsonFlag, exit_with_result
from acot_cli.robot import format_park_hint
from acot_cli.terminal import confirm_action, has_terminal

if TYPE_CHECKING:
    from acot.action_space import ActionSpace
    from acot.compatibility.signature import DeclaredMetadata
    from acot.control.arm import Arm
    from acot.deployment.trials import DeploymentConfig, DeploymentResult, Trial

logger = logging.getLogger(__name__)

DEMO_CHECKPOINT = "runs/demo"
MAX_TRIAL_SECONDS = 4 * 3600
END_REASON_TEXTS = {
    "interrupted": "interrupted",
    "error": "stopped by an error",
    "alarm": "stopped by the monitor's alarm",
}


def run(
    robot: Annotated[
        str,
        typer.Option(help="sim (the simulated arm), a profile's name such as agilex or so101, or its path."),
    ],
    task: Annotated[str, typer.Option(help='The instruction, such as "pick the blue doll".')],
    checkpoint: Annotated[
        str | None,
        typer.Option(metavar="CKPT", help=f"{CHECKPOINT_HELP} Default: the profile's, or {DEMO_CHECKPOINT}."),
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The directory to add the episodes to. Default: runs/ROBOT.")
    ] = None,
    trial_count: Annotated[
        int, typer.Option("--trials", min=1, help="The number of trials (rollouts). The policy loads once.")
    ] = 1,
    max_seconds: Annotated[
        float | None,
        typer.Option(
            help="The time that the policy controls the arm per trial. On a real arm: default 60, maximum "
            "4 hours. With sim: default the suite's limit, maximum 60."
        ),
    ] = None,
    hold_on_alarm: Annotated[
        bool,
        typer.Option(
            "--hold-on-alarm", help="Hold the arm when the monitor's score exceeds the calibrated threshold."
        ),
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run",
            help="Read the arm and the cameras, plan for 5 s from the home pose, and report the latency. "
            "Nothing is enabled, commanded or saved.",
        ),
    ] = False,
    config_file: Annotated[
        Path | None,
        typer.Option(
            "--config",
            help="A config whose data.action_space table declares the policy's actions, if the checkpoint "
            "does not record them. It replaces the profile's data_action_space.",
        ),
    ] = None,
    overrides: Overrides = None,
    actions_per_chunk: ActionsPerChunk = None,
    seed: Seed = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    flow_steps: FlowSteps = None,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Skip the confirmation prompt. A real arm needs it without a terminal."),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Run a policy on an arm, and record the rollouts.

    On a real arm, each trial starts with a slow move to the home pose. The motors stay on at the end.
    """
    from acot.deployment.trials import DeploymentConfig
    from acot.errors import ConfigError

    if max_seconds is not None and not 0 < max_seconds <= MAX_TRIAL_SECONDS:
        raise ConfigError(f"--max-seconds must be in (0, {MAX_TRIAL_SECONDS}], got {max_seconds:g}.")
    output_directory = output_directory or Path("runs", Path(robot).stem)
    config = DeploymentConfig(
        task, output_directory, trial_count, max_seconds, seed, hold_on_alarm, dry_run, actions_per_chunk
    )
    load_options = {"device": device, "precision": precision, "flow_steps": flow_steps}
    action_space = _read_action_space(config_file, overrides or []) if config_file or overrides else None
    if robot == "sim" and not dry_run:
        result = _run_in_simulator(checkpoint or DEMO_CHECKPOINT, load_options, config, action_space)
    else:
        result = _run_on_arm(robot, checkpoint, load_options, config, action_space, yes)
    if result.error:  # Logged first, because the error may be a closed standard output.
        logger.error("%s", result.error)
    text = "\n".join(_format_result(result, robot))
    exit_with_result(result.build_json(), text, as_json, result.error, result.is_interrupted)


def _read_action_space(config_file: Path | None, overrides: list[str]) -> ActionSpace:
    from acot.config.loading import load_config, parse_override
    from acot.errors import ConfigError

    for key, _ in map(parse_override, overrides):
        if key != "data.action_space":
            raise ConfigError(f"--set {key} has no effect, since only data.action_space applies. Remove it.")
    data_config = load_config(config_file or {}, overrides).data
    action_space = (data_config if overrides else data_config.list_dataset_configs()[0]).action_space
    if action_space is None:
        raise ConfigError(f"--config {config_file}: there is no [data.action_space] table. Add one.")
    return action_space


def _run_in_simulator(
    checkpoint: str, load_options: dict[str, Any], config: DeploymentConfig, action_space: ActionSpace | None
) -> DeploymentResult:
    import acot
    from acot.codec.action_layout import build_policy_embodiment
    from acot.deployment.sim import SimulatedArm, run_simulated_trials
    from acot.deployment.trials import DeploymentResult

    embodiment = build_policy_embodiment(SimulatedArm.embodiment, SimulatedArm.limits, action_space)
    policy = acot.load(checkpoint, embodiment=embodiment, real_time=False, **load_options)
    policy.check_instruction(config.task)
    trials, error_message = [], None
    try:
        for trial in run_simulated_trials(policy, config, action_space):
            trials.append(trial)
            if config.trial_count > 1:
                logger.info("Trial %d of %d. %s.", len(trials), config.trial_count, trial.achieved)
    except (acot.AcotError, OSError) as error:
        if not trials:
            raise
        error_message = str(error)
    return DeploymentResult(trials, error_message, any(trial.ended == "interrupted" for trial in trials))


def _run_on_arm(
    robot: str,
    checkpoint: str | None,
    load_options: dict[str, Any],
    config: DeploymentConfig,
    action_space: ActionSpace | None,
    yes: bool,
) -> DeploymentResult:
    import acot
    from acot.codec.action_layout import build_policy_embodiment
    from acot.control.clock import RealClock
    from acot.control.planner import ProcessPlanner
    from acot.deployment.preflight import run_preflight
    from acot.deployment.session import Session
    from acot.envs.record import lock_recording_directory
    from acot_cli.run_console import open_console

    connection, checkpoint, declared_metadata = _find_arm(robot, checkpoint, config)
    if action_space:
        declared_metadata = replace(declared_metadata, action_space=action_space)
    question = (
        f"The arm will move to its home pose, set its gripper, and then try to '{config.task}'. Move it?"
    )
    is_confirmed = yes or config.dry_run
    with connection as arm:
        if not has_terminal():  # Fail before the slow loading of the policy.
            confirm_action(question, is_confirmed)
        embodiment = build_policy_embodiment(arm.embodiment, arm.limits, declared_metadata.action_space)
        load_policy = partial(acot.load, checkpoint, embodiment=embodiment, **load_options)
        with closing(ProcessPlanner(load_policy)) as planner:
            logger.info("Loading and warming up the policy.")
            preflight = run_preflight(arm, planner, config, RealClock(), declared_metadata)
            with lock_recording_directory(config.output_directory) as first_episode_index:
                logger.info("%s", preflight.describe_timing())
                confirm_action(question, is_confirmed)
                with open_console() as console:
                    prompt_for_label = not config.dry_run and (config.trial_count > 1 or not yes)
                    return Session(preflight, config, console, prompt_for_label=prompt_for_label).run(
                        first_episode_index
                    )


def _find_arm(
    robot: str, checkpoint: str | None, config: DeploymentConfig
) -> tuple[AbstractContextManager[Arm], str, DeclaredMetadata]:
    """Return the unopened connection, the checkpoint, and the profile's `data_*` keys."""
    from acot.compatibility.signature import DeclaredMetadata
    from acot.deployment.sim import SimulatedArm
    from acot.envs.built_in import create_env_for_instruction
    from acot.envs.protocol import SceneSplit
    from acot.errors import ConfigError
    from acot.robots import connect
    from acot.robots.profile import find_profile

    if robot == "sim":
        scene = create_env_for_instruction(config.task, (SceneSplit.EVALUATION, config.seed, 0))
        # The simulated arm has no profile, so declare its units here.
        declared_metadata = DeclaredMetadata(SimulatedArm.embodiment.fps, "rad", "m", "position")
        return nullcontext(SimulatedArm(scene)), checkpoint or DEMO_CHECKPOINT, declared_metadata
    profile = find_profile(robot)
    if not (checkpoint := checkpoint or profile.checkpoint):
        raise ConfigError(f"{profile.file}: checkpoint is not set. Set it there, or pass --checkpoint.")
    if config.dry_run:
        profile.validate_dry_run()
    return connect(profile), checkpoint, profile.declared_metadata


def _format_result(result: DeploymentResult, robot: str) -> list[str]:
    lines = _format_trial(result.trials[0]) if len(result.trials) == 1 else []
    if len(result.trials) > 1:
        for trial_number, trial in enumerate(result.trials, 1):
            episode_suffix = f", {trial.episode}" if trial.episode else ""
            lines.append(
                f"Trial {trial_number}: {_format_outcome(trial)}, {trial.steps} steps{episode_suffix}"
            )
        if result.confidence_interval:
            low, high = result.confidence_interval
            lines.append(
                f"Success: {result.success_count} of {result.labeled_count} labeled trials, "
                f"{result.success_rate:.0%} (95% interval {low:.0%} to {high:.0%})"
            )
    if statistics := result.statistics:
        lines.append(
            f"Planning latency: median {statistics.median_latency_ms:.0f} ms, "
            f"max {statistics.max_latency_ms:.0f} ms. Late ticks: {statistics.late_ticks}"
        )
        lines.append("Nothing was sent to the arm." if statistics.dry_run else format_park_hint(robot))
    return lines


def _format_trial(trial: Trial) -> list[str]:
    from acot.deployment.sim import SimulatedTrial
    from acot_cli.run_console import format_guard_events

    if isinstance(trial, SimulatedTrial):
        final_state = trial.achieved.replace(":", f" after {trial.steps} steps:", 1)
        lines = [f"Objects: {', '.join(trial.objects)}", final_state]
        if trial.guard_events.get("unreachable") or trial.guard_events.get("singularity"):
            lines.append(f"Guard events: {format_guard_events(trial.guard_events)}")
    else:
        lines = [f"Steps: {trial.steps}", f"Guard events: {format_guard_events(trial.guard_events)}"]
    lines.append(f"Outcome: {_format_outcome(trial)}")
    if trial.highest_score is not None:
        alarm_suffix = "" if trial.alarm_step is None else f", with an alarm at step {trial.alarm_step}"
        lines.append(f"Monitor: the highest score was {trial.highest_score:.2f}{alarm_suffix}")
    if isinstance(trial, SimulatedTrial):
        lines.append(f"Video: {trial.video}")
    if trial.episode:
        lines.append(f"Episode: {trial.episode}")
    return lines


def _format_outcome(trial: Trial) -> str:
    from acot.deployment.sim import SimulatedTrial

    if trial.ended in END_REASON_TEXTS:
        return END_REASON_TEXTS[trial.ended]
    if trial.success is not None:
        return "success" if trial.success else "failure"
    if isinstance(trial, SimulatedTrial):
        return "unlabeled, because the instruction does not name exactly one object"
    return "unlabeled"
