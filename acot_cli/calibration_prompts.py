"""The terminal dialog of `acot robot calibrate`."""

import logging
from collections.abc import Callable, Iterable

import typer

from acot.control.clock import RealClock
from acot.robots.feetech import ServoBus
from acot.robots.so101_calibration import MOTOR_NAMES, Calibration, measure_calibration

logger = logging.getLogger(__name__)


def calibrate_interactively(bus: ServoBus, read_key: Callable[[], str]) -> Calibration:
    def wait_until_centered() -> None:
        logger.info("Move every joint to the middle of its range, and half open the gripper. Press Enter.")
        while is_waiting_for_enter():
            pass
        logger.info("Move every joint except wrist_roll to both ends. Then press Enter. Range in degrees:")

    def show_ranges(ranges_degrees: Iterable[float]) -> bool:
        columns = (
            f"{name.removeprefix('shoulder_')} {span:3.0f}"
            for name, span in zip(MOTOR_NAMES, ranges_degrees, strict=True)
        )
        should_continue = is_waiting_for_enter()
        typer.echo("\r" + "   ".join(columns), err=True, nl=not should_continue)
        return should_continue

    def is_waiting_for_enter() -> bool:
        RealClock().sleep(0.02)
        return read_key() != "\n"

    return measure_calibration(bus, wait_until_centered, show_ranges)
