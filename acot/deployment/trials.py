"""The configuration and the results of `acot run`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from acot.errors import ConfigError
from acot.evaluation.intervals import compute_wilson_interval
from acot.monitoring.monitor import Assessment, Monitor
from acot.types import Plan

EndReason = Literal["success", "failure", "skip", "time", "alarm", "quit", "interrupted", "error"]


@dataclass(frozen=True)
class DeploymentConfig:
    task: str
    output_directory: Path
    trial_count: int = 1
    max_seconds: float | None = None  # Per trial. None selects the robot's default.
    seed: int = 0
    hold_on_alarm: bool = False
    dry_run: bool = False
    actions_per_chunk: int | None = None  # None is half a chunk.


@dataclass(frozen=True)
class Trial:
    """The result of one trial. The field names are --json keys."""

    task: str  # The instruction at the end of the trial
    success: bool | None  # None if it has no label
    ended: EndReason
    steps: int
    guard_events: dict[str, int]
    highest_score: float | None  # The maximum monitor score
    alarm_step: int | None  # The step of the first alarm
    episode: Path | None


@dataclass(frozen=True)
class SessionStatistics:
    """The timing of a session on a real arm, or of a dry run. The field names are --json keys."""

    dry_run: bool
    overlapped: bool  # Whether planning overlapped with motion at the end
    samples: int
    late_ticks: int
    median_latency_ms: float
    max_latency_ms: float


@dataclass(frozen=True)
class DeploymentResult:
    """The completed trials, and the error or signal that ended the run early, if any."""

    trials: Sequence[Trial]
    error: str | None
    is_interrupted: bool
    statistics: SessionStatistics | None = None  # None in the simulator

    @property
    def labeled_count(self) -> int:
        return sum(trial.success is not None for trial in self.trials)

    @property
    def success_count(self) -> int:
        return sum(bool(trial.success) for trial in self.trials)

    @property
    def success_rate(self) -> float | None:
        """The fraction of labeled trials that succeeded."""
        return self.success_count / self.labeled_count if self.labeled_count else None

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        """The 95% Wilson interval of `success_rate`."""
        return compute_wilson_interval(self.success_count, self.labeled_count) if self.labeled_count else None

    def build_json(self) -> dict[str, Any]:
        """The --json object. The last trial's fields are repeated at the top level."""
        return {
            **(asdict(self.trials[-1]) if self.trials else {}),
            "interrupted": self.is_interrupted,
            "error": self.error,
            "trials": [asdict(trial) for trial in self.trials],
            "judged": self.labeled_count,  # The documented key for the number of labeled trials
            "successes": self.success_count,
            "success_rate": self.success_rate,
            "interval": self.confidence_interval,
            **(asdict(self.statistics) if self.statistics else {}),
        }


class ScoreTracker:
    """Accumulates the monitor's scores over one trial. Without a monitor it stays empty."""

    def __init__(self, monitor: Monitor | None) -> None:
        self.monitor = monitor
        self.latest_assessment: Assessment | None = None
        self.max_score: float | None = None
        self.alarm_step: int | None = None

    @property
    def has_alarm(self) -> bool:
        return bool(self.latest_assessment and self.latest_assessment.alarm)

    @property
    def provenance(self) -> dict[str, Any]:
        """The conditions of the scores, which are stored in the episode file."""
        conditions = self.monitor and self.monitor.conditions
        return {"score_conditions": asdict(conditions)} if conditions else {}

    def add(self, step: int, plan: Plan) -> None:
        if self.monitor:
            self.latest_assessment = self.monitor.assess(step, plan)
            self.max_score = max(self.max_score or 0.0, self.latest_assessment.score)
            if self.has_alarm and self.alarm_step is None:
                self.alarm_step = step

    def reset_monitor(self) -> None:
        """Clear the monitor's history, because plans from before a pause do not predict later ones."""
        self.latest_assessment = None
        if monitor := self.monitor:
            self.monitor = Monitor(monitor.scale, monitor.threshold, monitor.conditions, monitor.rotations)


def validate_threshold(monitor: Monitor | None) -> None:
    if not monitor or monitor.threshold is None:
        raise ConfigError(
            "--hold-on-alarm needs the monitor's threshold, and this policy has none for its precision "
            "and flow steps. Set it with `acot eval CKPT --data PATH --calibrate`, or with --suite."
        )
