"""The interface between a session and its human operator."""

from dataclasses import dataclass, field
from typing import Literal, Protocol

from acot.monitoring.monitor import Assessment

OperatorCommand = Literal[
    "run", "pause", "home", "instruct", "success", "failure", "skip", "quit", "interrupted"
]


@dataclass
class SessionStatus:
    """Written by the session, and read by the display thread."""

    phase: str = "starting"
    trial_number: int = 1
    elapsed_seconds: float = 0  # Time under policy control in this trial
    command_count: int = 0  # Total, over all trials
    latency_seconds: float | None = None  # Latency of the last plan
    guard_events: dict[str, int] = field(default_factory=dict)
    assessment: Assessment | None = None


class Operator(Protocol):
    """No method but `read_instruction` may block."""

    is_attended: bool  # Whether keyboard input is available
    status: SessionStatus

    def poll_command(self) -> OperatorCommand | None:
        """Return the next command, if any. After "interrupted", every call returns "interrupted"."""
        ...

    def read_instruction(self) -> str:
        """Block until an instruction is entered. An empty string keeps the current one."""
        ...
