"""Limits an arm to one command per control period."""

import numpy as np

from acot.control.arm import Arm
from acot.control.clock import Clock
from acot.control.guards import UnsafeMotionError


class RateLimitedArm:
    """The `Env` of a real arm. Enabling the arm is left to the caller."""

    def __init__(self, arm: Arm, instruction: str, clock: Clock) -> None:
        if not arm.embodiment.fps:
            raise UnsafeMotionError("The arm's embodiment has no control frequency (fps).")
        self.arm, self.instruction, self.clock = arm, instruction, clock
        self.embodiment, self.limits = arm.embodiment, arm.limits
        self.period_seconds = 1 / arm.embodiment.fps
        self.late_tick_count = 0
        self._next_tick_time: float | None = None

    def state(self) -> np.ndarray:
        return self.arm.state()

    def images(self) -> dict[str, np.ndarray]:
        return self.arm.images()

    def step(self, command: np.ndarray) -> None:
        self.arm.send(command)
        self.wait()

    def wait(self) -> None:
        """Sleep until the next tick. Late ticks are not caught up, because that would speed up the arm."""
        now = self.clock.get_time()
        if self._next_tick_time is None or now > self._next_tick_time + self.period_seconds / 2:
            self.late_tick_count += self._next_tick_time is not None
            self._next_tick_time = now
        self._next_tick_time += self.period_seconds
        self.clock.sleep(self._next_tick_time - now)

    def hold(self) -> None:
        self.arm.hold()
        self._next_tick_time = None

    def has_succeeded(self) -> bool:
        return False
