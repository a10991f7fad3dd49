"""acot data record"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from acot_cli.options import SUITE_HELP, Expert, Instruction, Python, Seed, SuiteOptions, Timeout, Workers
from acot_cli.output import JsonFlag, exit_with_result, print_result, show_progress
from acot_cli.robot import FOLLOW_LEADER_QUESTION, ROBOT_HELP, YesFlag, format_park_hint
from acot_cli.terminal import BackgroundLogger, confirm_action, has_terminal, open_key_reader


def record(
    output_directory: Annotated[Path, typer.Option("--out", help="The directory to add episodes to.")],
    suite: Annotated[str | None, typer.Option(help=f"A suite with a scripted expert. {SUITE_HELP}")] = None,
    robot: Annotated[str | None, typer.Option(metavar="NAME", help=ROBOT_HELP)] = None,
    episode_count: Annotated[
        int, typer.Option("--episodes", min=1, max=1_000_000, help="The number of episodes to record.")
    ] = 100,
    task: Annotated[
        list[str] | None,
        typer.Option(help="A robot's instruction, or a suite's task name or index. Repeat it to cycle."),
    ] = None,
    instruction: Instruction = None,
    expert: Expert = None,
    suite_options: SuiteOptions = None,
    seed: Seed = 0,
    workers: Workers = None,
    python: Python = None,
    timeout: Timeout = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Record demonstrations, in simulation or by teleoperation.

    With --suite, its scripted expert is recorded. With --robot, the operator moves a leader arm.
    """
    from acot.envs import record as recording
    from acot.envs.options import parse_suite_options
    from acot.envs.pool import DEFAULT_TIMEOUT_SECONDS, PoolConfig, SimulatorPool
    from acot.envs.schedule import select_tasks

    if robot is not None and suite is None:
        if seed or {workers, python, timeout} != {None}:
            raise typer.BadParameter("--seed, --workers, --python and --timeout require --suite.")
        if expert or suite_options:
            raise typer.BadParameter("--expert and --suite-option require --suite.")
        if instruction is not None and task:
            raise typer.BadParameter("Pass either --instruction or --task.")
        instructions = task or ([] if instruction is None else [instruction])
        _record_with_leader(robot, output_directory, episode_count, instructions, yes, as_json)
        return
    if suite is None or robot is not None:
        raise typer.BadParameter("Pass exactly one of --suite and --robot.")
    options = parse_suite_options(suite_options, instruction, expert)
    config = PoolConfig(workers, python, timeout or DEFAULT_TIMEOUT_SECONDS, suite_options=options)
    with SimulatorPool(suite, config) as pool:
        tasks = select_tasks(pool.metadata.tasks, task or [])
        with (
            recording.lock_recording_directory(output_directory) as first_index,
            show_progress() as progress,
            closing(pool),  # The workers must exit before the lock is released.
        ):
            failed_attempt_count = recording.record_with_pool(
                pool,
                tasks,
                output_directory,
                range(first_index, first_index + episode_count),
                seed,
                progress,
            )
    text = f"Added {episode_count} episodes to {output_directory}. "
    text += f"Discarded failed attempts: {failed_attempt_count}."
    print_result(
        {"out": output_directory, "episodes": episode_count, "failed_attempts": failed_attempt_count},
        text,
        as_json,
    )


def _record_with_leader(
    robot: str, output_directory: Path, episode_count: int, tasks: list[str], yes: bool, as_json: bool
) -> None:
    from acot.control.clock import RealClock
    from acot.control.signals import catch_motion_stop_signals
    from acot.envs.record import get_episode_path, lock_recording_directory, validate_same_embodiment
    from acot.errors import AcotError
    from acot.robots import connect
    from acot.robots.piper import LEADER_RESET_HINT, PiperProfile
    from acot.robots.profile import find_profile
    from acot.robots.teleoperation import TeleoperationSession

    profile, clock, saved_count = find_profile(robot), RealClock(), 0
    if not tasks or not all(map(str.strip, tasks)):
        raise AcotError('--task must be a non-empty instruction, such as --task "pick the blue doll".')
    if not has_terminal():
        raise AcotError("Recording requires a terminal, because keys start and end each episode.")
    with lock_recording_directory(output_directory) as first_index:
        validate_same_embodiment(output_directory, profile.embodiment, str(profile.file))
        with connect(profile, clock, with_leader=True) as arm:
            arm.state()
            if not profile.has_direct_leader:
                confirm_action(FOLLOW_LEADER_QUESTION, yes)
            with (
                catch_motion_stop_signals() as stop_event,
                open_key_reader() as read_key,
                BackgroundLogger(stop_event),
            ):
                session = TeleoperationSession(arm, clock, read_key, stop_event.is_set)
                while saved_count < episode_count and session.record_episode(
                    get_episode_path(output_directory, first_index + saved_count),
                    tasks[saved_count % len(tasks)],
                ):
                    saved_count += 1
    text = f"Added {saved_count} episodes to {output_directory}. Discarded: {session.discarded_count}."
    needs_leader_reset = profile.has_direct_leader and isinstance(profile, PiperProfile)
    text += f"\n{LEADER_RESET_HINT if needs_leader_reset else format_park_hint(robot)}"
    result = {"out": output_directory, "episodes": saved_count, "failed_attempts": session.discarded_count}
    exit_with_result(result, text, as_json, is_interrupted=stop_event.is_set())
