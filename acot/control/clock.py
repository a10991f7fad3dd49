"""The control loop's clock, real or simulated."""

import time
from typing import Protocol


class Clock(Protocol):
    def get_time(self) -> float:
        """Monotonic time in seconds."""
        ...

    def sleep(self, seconds: float) -> None:
        """Returns immediately if `seconds` <= 0."""
        ...


class RealClock:
    def get_time(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(max(0.0, seconds))


class SimulatedClock:
    """Time advances only in `sleep`, which returns immediately."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def get_time(self) -> float:
        return self.seconds

    def sleep(self, seconds: float) -> None:
        self.seconds += max(0.0, seconds)
