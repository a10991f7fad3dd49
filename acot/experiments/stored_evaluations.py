"""Finds and reads the evaluation reports. A checksum ties each report to the weights that it scored."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from acot.errors import AcotError
from acot.evaluation.intervals import compute_wilson_interval
from acot.evaluation.report import DEFAULT_OUTPUT_ROOT, REPORT_FILENAME
from acot.experiments.stored_run import StoredRun

logger = logging.getLogger(__name__)

SEARCH_PATTERNS = [f"{'*/' * depth}{REPORT_FILENAME}" for depth in range(3)]
RUN_REPORT_PATTERN = "eval-*.json"  # An ablation and closed-loop validation write these into the run.
CHECKSUM_PATTERN = re.compile(rb'"(?:checksum|weights_id)": "(\w+)"')
HEAD_BYTES = 8192  # The part of a report that contains its checksum
SUCCESS_RATE, ACTION_RMSE = "success_rate", "action_rmse"


@dataclass(frozen=True)
class StoredEvaluation:
    report: Path
    source: str  # The suite's name or the dataset's path
    metric: str  # SUCCESS_RATE or ACTION_RMSE
    value: float
    episode_count: int
    checkpoint: str
    checksum: str | None
    step: int | None  # None if the checkpoint is unknown
    held_out: bool | None  # False for errors on training data, and None if that is unknown
    # The settings that must be equal for two evaluations to measure the same quantity
    conditions: dict[str, Any]
    # The settings of the policy under test: the precision, flow steps, executed actions and embodiment
    policy_settings: dict[str, Any]
    scores: dict[Any, float] = field(repr=False)  # By scene or episode fingerprint. Omits simulator errors.

    def serialize_summary(self) -> dict[str, Any]:
        """The --json keys."""
        content: dict[str, Any] = {"report": self.report, "step": self.step, "episodes": self.episode_count}
        if self.metric == ACTION_RMSE:
            content |= {"data": self.source, ACTION_RMSE: self.value, "held_out": self.held_out}
            content |= self.conditions
        else:
            success_count = round(self.value * self.episode_count)
            interval = compute_wilson_interval(success_count, self.episode_count)
            content |= {"suite": self.source, "successes": success_count, SUCCESS_RATE: self.value}
            content |= {
                "interval": interval,
                "split": self.conditions["split"],
                "seed": self.conditions["seed"],
            }
        return content | self.policy_settings


def read_evaluation(path: Path) -> StoredEvaluation:
    try:
        report = json.loads(path.read_bytes())
        return StoredEvaluation(
            report=path,
            checkpoint=report.get("checkpoint", ""),
            checksum=report.get("checksum", report.get("weights_id")),
            step=None,
            **(_parse_suite_report if "suite" in report else _parse_dataset_report)(report),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise AcotError(f"{path}: the report is corrupt, or was not written by `acot eval`.") from None


def match_checkpoint(evaluation: StoredEvaluation, run: StoredRun) -> StoredEvaluation | None:
    """Add the step and the embodiment of the checkpoint that was scored. None if `run` lacks it."""
    for checkpoint in run.checkpoints:
        if evaluation.checksum in checkpoint.embodiment_by_checksum:
            embodiment = {"embodiment": checkpoint.embodiment_by_checksum[evaluation.checksum]}
            return replace(
                evaluation,
                step=checkpoint.manifest.step,
                policy_settings=evaluation.policy_settings | embodiment,
            )
    return None


def find_evaluations(runs: Sequence[StoredRun]) -> list[list[StoredEvaluation]]:
    """For each run, the evaluations of its checkpoints, in order of step.

    It searches two levels below each run and its parent directory, the working directory, and runs/.
    """
    checksums = {key for run in runs for item in run.checkpoints for key in item.embodiment_by_checksum}
    evaluations = []
    for path in _list_report_paths(runs):
        with suppress(OSError), path.open("rb") as file:  # Another user's report may be unreadable.
            if checksums.intersection(map(bytes.decode, CHECKSUM_PATTERN.findall(file.read(HEAD_BYTES)))):
                try:
                    evaluations.append(read_evaluation(path))
                except AcotError as error:
                    logger.warning("%s", error)
    matches_by_run = [filter(None, [match_checkpoint(item, run) for item in evaluations]) for run in runs]
    return [sorted(matches, key=lambda evaluation: evaluation.step or 0) for matches in matches_by_run]


def _list_report_paths(runs: Sequence[StoredRun]) -> list[Path]:
    directories = {(run.run_directory or run.directory).resolve() for run in runs}
    roots = {
        Path.cwd(),
        DEFAULT_OUTPUT_ROOT.parent.resolve(),
        *directories,
        *(path.parent for path in directories),
    }
    paths = [path for root in roots for pattern in SEARCH_PATTERNS for path in root.glob(pattern)]
    paths += [path for directory in directories for path in directory.glob(RUN_REPORT_PATTERN)]
    return sorted({path.resolve() for path in paths})


def _parse_suite_report(report: dict[str, Any]) -> dict[str, Any]:
    outcomes = report["outcomes"]
    # An ablation's report from acot 0.3.0 has only the MuJoCo version, and uses the default protocol.
    versions, protocol = report.get("versions", {"mujoco": report.get("mujoco")}), report.get("protocol", {})
    return {
        "source": report["suite"],
        "metric": SUCCESS_RATE,
        "value": fmean(bool(outcome["success"]) for outcome in outcomes),
        "episode_count": len(outcomes),
        "held_out": True,
        "conditions": {
            "suite": report["suite"],
            "split": report.get("split", "evaluation"),
            "seed": report["seed"],
        }
        | {f"{name} version": version for name, version in versions.items()}
        | {key: value for key, value in protocol.items() if key != "replan_every"},
        "policy_settings": {key: report.get(key) for key in ("precision", "flow_steps", "actions_per_chunk")},
        "scores": {
            (outcome["episode"], outcome["task"]): float(outcome["success"])
            for outcome in outcomes
            if outcome["success"] is not None
        },
    }


def _parse_dataset_report(report: dict[str, Any]) -> dict[str, Any]:
    return {
        "source": report["data"],
        "metric": ACTION_RMSE,
        "value": float(report[ACTION_RMSE]),
        "episode_count": report["episodes"],
        "held_out": report["held_out"],
        "conditions": {"actions_per_chunk": report["actions_per_chunk"]},
        "policy_settings": {key: report[key] for key in ("precision", "flow_steps")},
        "scores": {episode["fingerprint"]: float(episode[ACTION_RMSE]) for episode in report["by_episode"]},
    }
