"""The result of a suite evaluation, and its output directory."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields
from itertools import count
from pathlib import Path
from typing import Any, Literal

from acot.errors import AcotError
from acot.evaluation.conditions import EvaluationConditions, format_replay_command
from acot.evaluation.config import Shard
from acot.evaluation.monitor_metrics import MonitorMetrics, compute_monitor_metrics
from acot.evaluation.outcome_log import OUTCOME_LOG_FILENAME, OutcomeLog
from acot.evaluation.summary import SuiteMetrics, summarize_outcomes
from acot.utils.filesystem import remove_temporary_directories, write_text
from acot.utils.output_directory import lock_output_directory, validate_output_directory

REPORT_FILENAME = "eval.json"
DEFAULT_OUTPUT_ROOT = Path("runs/eval")


@dataclass(frozen=True)
class SuiteResult(SuiteMetrics):
    """The result of `evaluate_suite`: the metrics, and the conditions under which they were measured."""

    conditions: EvaluationConditions
    shard: Shard
    full_protocol: bool | None  # None if the suite defines no episode counts
    shortfalls: list[str]  # Deviations from the full protocol; named after its key in eval.json
    replay_command: str | None  # Replays the first failed episode
    monitor: MonitorMetrics | None
    report_path: Path | None = None
    videos: Sequence[Path] = ()  # Of failed episodes; only `acot.evaluate` writes them

    def serialize_metrics(self) -> dict[str, Any]:
        """The fields of SuiteMetrics as JSON values."""
        values = asdict(self)
        return {field.name: values[field.name] for field in fields(SuiteMetrics)}

    def serialize_report(self) -> dict[str, Any]:
        """The content of eval.json."""
        return {
            **self.conditions.model_dump(mode="json", exclude={"scenes", "planned_episodes", "episode_ids"}),
            "shard": str(self.shard),
            "full_protocol": self.full_protocol,
            "shortfalls": self.shortfalls,
            "mujoco": self.conditions.versions.get("mujoco"),
            "replay_command": self.replay_command,
            "monitor": self.monitor and asdict(self.monitor),
            **self.serialize_metrics(),
        }


def build_result(log: OutcomeLog) -> SuiteResult:
    conditions, metrics = log.conditions, summarize_outcomes(log.outcomes.values())
    deviations = list(conditions.shortfalls or [])
    if log.shard.shard_count > 1:
        deviations.append(f"this is shard {log.shard}")
    if metrics.errors:
        deviations.append(f"the simulator failed in {len(metrics.errors):,} of the episodes")
    monitor_metrics = None
    if conditions.monitor:
        scored = [outcome for outcome in metrics.outcomes if outcome["success"] is not None]
        monitor_metrics = compute_monitor_metrics(scored, **conditions.monitor.model_dump())
    return SuiteResult(
        **vars(metrics),
        conditions=conditions,
        shard=log.shard,
        full_protocol=None if conditions.shortfalls is None else not deviations,
        shortfalls=deviations,
        replay_command=format_replay_command(conditions, metrics.failed_episodes),
        monitor=monitor_metrics,
    )


def write_report(report: dict[str, Any], directory: Path) -> Path:
    """Write eval.json, and return its path."""
    path = directory / REPORT_FILENAME
    write_text(path, json.dumps(report, indent=1))
    return path


@contextmanager
def reserve_output_directory(
    path: Path | Literal["auto"], suite: str, resume: bool = False
) -> Iterator[Path]:
    """Lock an empty directory or, with `resume`, one that contains an evaluation."""
    directory = _create_numbered_directory(suite) if path == "auto" else Path(path)

    def validate_directory() -> None:
        if not (directory / OUTCOME_LOG_FILENAME).is_file():
            validate_output_directory(directory)
        elif not resume:
            raise AcotError(
                f"{directory} already contains an evaluation. "
                "Pass a new or empty directory, or resume it with `acot eval --resume`."
            )

    try:
        validate_directory()
        with lock_output_directory(directory):
            validate_directory()  # Another process may have written to it before the lock was acquired.
            remove_temporary_directories(directory)
            yield directory
    finally:
        if path == "auto":
            with suppress(OSError):  # The directory is empty only if no episode finished.
                directory.rmdir()


def _create_numbered_directory(suite: str) -> Path:
    suite = re.sub(r"[^\w.-]+", "-", suite)  # As in gym:MODULE:NAMESPACE/ID
    with suppress(OSError):  # The parent may be read-only, a file or a dangling symlink.
        DEFAULT_OUTPUT_ROOT.mkdir(parents=True, exist_ok=True)
    if not (DEFAULT_OUTPUT_ROOT.is_dir() and os.access(DEFAULT_OUTPUT_ROOT, os.W_OK)):
        return Path(tempfile.mkdtemp(prefix=f"acot-eval-{suite}-"))
    candidates = (DEFAULT_OUTPUT_ROOT / f"{suite}-{index:03d}" for index in count(1))
    while True:
        with suppress(FileExistsError):
            (directory := next(candidates)).mkdir()
            return directory
