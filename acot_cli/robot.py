"""acot robot"""

import logging
import math
from dataclasses import asdict
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.options import DATASET_HELP, DataConfigOption, Overrides
from acot_cli.output import JsonFlag, exit_with_result, print_result, show_progress
from acot_cli.terminal import BackgroundLogger, confirm_action, has_terminal, open_key_reader

if TYPE_CHECKING:
    from acot.robots.diagnostics import RobotDiagnostics

logger = logging.getLogger(__name__)

ROBOT_HELP = "A profile's name, such as agilex or so101, or its path."
RobotOption = Annotated[str, typer.Option(metavar="NAME", help=ROBOT_HELP)]
YesFlag = Annotated[bool, typer.Option("--yes", help="Skip the confirmation prompt.")]
WATCH_INTERVAL_SECONDS = 0.5
FOLLOW_LEADER_QUESTION = (
    "The arm will move slowly to the leader's pose, then follow it. Is its workspace clear?"
)

app = typer.Typer(no_args_is_help=True, help="Check, calibrate and move an arm without a policy.")


def format_park_hint(robot: str) -> str:
    return f"The motors are still on. To power off safely, run: acot robot park --robot {quote(robot)}"


@app.command()
def check(
    robot: RobotOption,
    checkpoint: Annotated[
        str | None, typer.Option(metavar="CKPT", help="The policy to compare with. Default: the profile's.")
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="The dataset whose images to compare with. Default: the run's."),
    ] = None,
    config_path: DataConfigOption = None,
    overrides: Overrides = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The camera comparison to write, as .png or .jpg.")
    ] = Path("cameras.png"),
    watch: Annotated[
        bool, typer.Option("--watch", help="Update the comparison twice a second, to aim a camera.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Check the arm and the cameras without moving anything.

    Lists ports and cameras, reads the joints, and compares them and the images with the training data.
    Exits with 1 if it finds a problem.
    """
    from acot.cameras.camera import list_cameras
    from acot.control.clock import RealClock
    from acot.control.signals import catch_motion_stop_signals
    from acot.robots.camera_comparison import write_camera_comparison
    from acot.robots.diagnostics import RobotDiagnostics
    from acot.robots.profile import find_profile
    from acot.viz.contact_sheet import validate_output_path

    validate_output_path(output)
    profile, clock = find_profile(robot), RealClock()
    ports, connected_cameras = profile.list_ports(), list_cameras()
    with RobotDiagnostics(profile, clock) as diagnostics:
        diagnostics.run(checkpoint or profile.checkpoint, data, config_path, overrides or [])
        if live_images := diagnostics.read_images():
            write_camera_comparison(output, live_images, diagnostics.training_images)
        if live_images and watch:
            logger.info("Updating %s until Ctrl-C. Open it in a viewer that reloads automatically.", output)
            with catch_motion_stop_signals(is_real_arm=False) as stop_event:
                while not stop_event.is_set() and (latest_images := diagnostics.read_images()):
                    write_camera_comparison(output, latest_images, diagnostics.training_images)
                    clock.sleep(WATCH_INTERVAL_SECONDS)
    sizes = {name: [image.shape[1], image.shape[0]] for name, image in live_images.items()}
    lines = [f"Profile: {profile.file}", f"Ports: {', '.join(ports) or 'none found'}"]
    lines += ["Connected cameras:" if connected_cameras else "Connected cameras: none found"]
    lines += [f"  {camera}" for camera in connected_cameras] + _format_readings(diagnostics)
    lines += [f"Camera {name}: {width}x{height}" for name, (width, height) in sizes.items()]
    if live_images:
        if diagnostics.training_images:
            lines.append(f"Wrote the camera images to {output}, next to those of {diagnostics.dataset_path}.")
        else:
            lines.append(f"Wrote the camera images to {output}. Add --data PATH to compare with a dataset.")
    lines += [f"Problem: {problem}" for problem in diagnostics.problems] or ["No problem found."]
    result = {
        "profile": profile.file,
        "ports": ports,
        "plugged_in": connected_cameras,  # This key and "picture" are --json keys, and cannot change.
        "arms": [asdict(arm) for arm in diagnostics.arms],
        "values": [asdict(joint) for joint in diagnostics.joints],
        "workspace": diagnostics.workspace_summary,
        "cameras": sizes,
        "picture": output if live_images else None,
        "problems": diagnostics.problems,
    }
    exit_with_result(result, "\n".join(lines), as_json, " ".join(diagnostics.problems))


def _format_readings(diagnostics: "RobotDiagnostics") -> list[str]:
    lines = []
    for arm in diagnostics.arms:
        power = {True: "motors on, ", False: "motors off, ", None: ""}[arm.powered]
        lines.append(f"Arm on {arm.port}: {power}pose {arm.pose}")
        if arm.limits:
            lines.append("  Reported limits: low {}, high {}".format(*arm.limits))
    for joint in diagnostics.joints:
        training_range = "   in training {:.3f} to {:.3f}".format(*joint.trained) if joint.trained else ""
        lines.append(f"  {joint.name:<24}{joint.now:9.3f} {joint.unit:<8}{training_range}".rstrip())
    return lines + ([diagnostics.workspace_summary] if diagnostics.workspace_summary else [])


@app.command()
def calibrate(
    robot: RobotOption,
    leader: Annotated[bool, typer.Option("--leader", help="Calibrate the leader arm.")] = False,
    arm: Annotated[
        int, typer.Option(min=1, max=2, help="The arm's position in the profile: 1 is left, 2 is right.")
    ] = 1,
    restore: Annotated[
        bool, typer.Option("--restore", help="Write the existing calibration file to the servos.")
    ] = False,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Calibrate the joint ranges of an SO-101.

    Writes a file in LeRobot's format. An existing file is backed up as NAME.json.1.
    """
    from contextlib import closing

    from acot.errors import AcotError, ConfigError
    from acot.robots import so101_calibration
    from acot.robots.profile import find_profile
    from acot.robots.so101 import So101Profile
    from acot_cli.calibration_prompts import calibrate_interactively

    profile = find_profile(robot)
    if not isinstance(profile, So101Profile):
        raise ConfigError(
            f"{profile.file}: this command supports only the SO-101, got robot = '{profile.robot}'."
        )
    if arm > len(profile.arms):
        raise ConfigError(f"{profile.file}: --arm is {arm}, but the profile has only one arm.")
    if not restore and not has_terminal():
        raise AcotError("Calibration requires a terminal, to confirm each step.")
    port, file, calibrate_command = profile.locate_arm(profile.arms[arm - 1], is_leader=leader)
    calibration = so101_calibration.read_calibration(file, calibrate_command) if restore else None

    with closing(so101_calibration.open_servo_bus(port)) as bus:
        if file.exists() and not restore:
            logger.warning("This replaces %s. Policies trained with it will have joint offsets.", file)
        confirm_action(f"The motors on {port} will be powered off. Is the arm resting or supported?", yes)
        if calibration:
            so101_calibration.write_servo_calibration(bus, calibration)
        else:
            with open_key_reader() as read_key:
                calibration = calibrate_interactively(bus, read_key)
            so101_calibration.copy_drive_modes(file, calibration)
            so101_calibration.write_calibration(file, calibration)
    result = {"file": file, "motors": {name: motor.model_dump() for name, motor in calibration.items()}}
    print_result(result, f"The servos on {port} now match the calibration in {file}.", as_json)


@app.command()
def replay(
    path: Annotated[Path, typer.Argument(metavar="PATH", help=DATASET_HELP)],
    robot: RobotOption,
    episode: Annotated[
        str | None,
        typer.Option(metavar="N", help="An episode's name, or the index in its name. Default: the first."),
    ] = None,
    speed: Annotated[
        float,
        typer.Option(min=0.05, max=1, help="The fraction of the recorded speed, and of the speed limit."),
    ] = 0.25,
    config_path: DataConfigOption = None,
    overrides: Overrides = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Replay a demonstration slowly, with the safety guards on."""
    from acot.config import load_dataset_config
    from acot.control.clock import RealClock
    from acot.control.signals import catch_motion_stop_signals
    from acot.data.dataset import open_dataset
    from acot.errors import ConfigError
    from acot.robots import connect
    from acot.robots.profile import find_profile
    from acot.robots.replay import replay_actions, resample_actions, select_episode
    from acot_cli.run_console import format_guard_events

    if not speed > 0:  # NaN passes Typer's range check.
        raise ConfigError(f"--speed must be in [0.05, 1], got {speed}.")
    profile, clock = find_profile(robot), RealClock()
    dataset = open_dataset(path, load_dataset_config(path, config_path, overrides=overrides or []))
    index = select_episode(dataset, episode)
    name = dataset.episode_metadata[index].name
    with connect(profile, clock, with_cameras=False) as arm:
        actions = resample_actions(arm, dataset, index, speed)
        arm.state()
        duration_seconds = len(actions) / profile.fps
        logger.info("Replaying %s of %s.", name, path)
        confirm_action(
            f"The arm will move to the first pose, then replay for {duration_seconds:.0f} s. "
            "Is its workspace clear?",
            yes,
        )
        with (
            catch_motion_stop_signals() as stop_event,
            BackgroundLogger(stop_event),
            show_progress() as progress,
        ):
            result = replay_actions(arm, actions, clock, stop_event.is_set, progress)
    errors = ", ".join(f"{joint} {error:.3g}" for joint, error in result.largest_errors.items())
    lines = [
        f"Replayed {result.steps} of {len(actions)} steps of {name}.",
        f"Maximum tracking errors: {errors}",
        f"Guard events: {format_guard_events(result.guard_events)}",
        format_park_hint(robot),
    ]
    exit_with_result(
        {"episode": name} | asdict(result), "\n".join(lines), as_json, is_interrupted=result.interrupted
    )


@app.command()
def teleoperate(
    robot: RobotOption,
    max_seconds: Annotated[
        float | None, typer.Option(help="Stop after this many seconds. Default: at q or Ctrl-C.")
    ] = None,
    yes: YesFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Move the arm with its leader, without recording.

    The safety guards are on. At the end, the arm holds its pose with the motors on.
    """
    from acot.control.clock import RealClock
    from acot.control.signals import catch_motion_stop_signals
    from acot.errors import ConfigError
    from acot.robots import connect
    from acot.robots.leader_tracker import LeaderTracker
    from acot.robots.profile import find_profile
    from acot.robots.teleoperation import QUIT_KEY
    from acot_cli.run_console import format_guard_events

    if max_seconds is not None and not max_seconds > 0:
        raise ConfigError(f"--max-seconds must be positive, got {max_seconds:g}.")
    profile, clock = find_profile(robot), RealClock()
    if profile.has_direct_leader:
        raise ConfigError(
            f"{profile.file}: a leader on the arm's own bus commands it directly, so acot can neither limit "
            "nor stop the motion. Connect the leader to a separate interface, and set leader_port."
        )
    with connect(profile, clock, with_leader=True, with_cameras=False) as arm:
        arm.state()
        confirm_action(FOLLOW_LEADER_QUESTION, yes)
        with (
            catch_motion_stop_signals() as stop_event,
            open_key_reader() as read_key,
            BackgroundLogger(stop_event),
        ):
            tracker = LeaderTracker(arm, clock)
            end_time = clock.get_time() + (max_seconds or math.inf)
            logger.info("Following the leader. q or Ctrl-C stops.")
            step_count = tracker.follow_leader(
                lambda: stop_event.is_set() or clock.get_time() >= end_time or read_key().lower() == QUIT_KEY
            )
    assert tracker.guard is not None
    if not tracker.is_leader_detected:
        logger.warning("No leader was detected, so the arm did not move. Check its power and its cable.")
    if clipping := tracker.guard.pop_clipping_warning():
        logger.warning("%s", clipping)
    events, late_tick_count = dict(tracker.guard.events), tracker.env.late_tick_count
    text = f"Steps: {step_count}. Late ticks: {late_tick_count}. Guard events: {format_guard_events(events)}"
    result = {"steps": step_count, "late_ticks": late_tick_count, "guard_events": events}
    exit_with_result(
        result, f"{text}\n{format_park_hint(robot)}", as_json, is_interrupted=stop_event.is_set()
    )


@app.command()
def park(robot: RobotOption, yes: YesFlag = False, as_json: JsonFlag = False) -> None:
    """Move the arm to its rest pose, and power it off.

    The power is cut only if every joint of every arm is within 5 degrees of the profile's `rest`.
    """
    from acot.control.clock import RealClock
    from acot.control.signals import catch_motion_stop_signals
    from acot.robots import connect, motions
    from acot.robots.profile import find_profile

    profile, clock = find_profile(robot), RealClock()
    with connect(profile, clock, with_cameras=False) as arm:
        arm.state()
        power_states = [driver.get_power_states() for driver in arm.drivers]
        if all(states and not any(states) for states in power_states):  # An empty list means unknown.
            print_result({"released": True, "moved": False}, "The motors are already off.", as_json)
            return
        confirm_action(
            "The arm will move to its rest pose, power off and drop any object. Is its workspace clear?", yes
        )
        with catch_motion_stop_signals() as stop_event, BackgroundLogger(stop_event):
            is_powered_off = motions.park_arm(arm, clock, stop_event.is_set)
    text = (
        "The arm is parked, and its motors are off."
        if is_powered_off
        else f"Stopped. {format_park_hint(robot)}"
    )
    exit_with_result(
        {"released": is_powered_off, "moved": True}, text, as_json, is_interrupted=not is_powered_off
    )
