"""The append-only log of an evaluation's outcomes, from which it is resumed and its shards are merged.

The first line is the header. Each later line is an outcome, and supersedes earlier lines of its episode.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from acot.errors import AcotError, format_truncated_list
from acot.evaluation.conditions import EvaluationConditions
from acot.evaluation.config import SINGLE_SHARD, Shard
from acot.evaluation.summary import Outcome
from acot.utils.filesystem import write_atomically

OUTCOME_LOG_FILENAME = "outcomes.jsonl"


class LogHeader(BaseModel):
    format_version: Literal[1, 2] = 2  # Version 2 added `conditions.episode_ids`.
    shard: Shard
    conditions: EvaluationConditions


@dataclass
class OutcomeLog:
    """The outcomes by episode id. They stay in memory until `save` is called."""

    conditions: EvaluationConditions
    shard: Shard
    outcomes: dict[int, Outcome] = field(default_factory=dict)
    path: Path | None = None

    @property
    def pending_ids(self) -> list[int]:
        episode_ids = self.shard.select_episode_ids(self.conditions.planned_ids)
        return [episode_id for episode_id in episode_ids if episode_id not in self.outcomes]

    @property
    def error_ids(self) -> list[int]:
        return sorted(outcome["episode"] for outcome in self.outcomes.values() if outcome["success"] is None)

    def save(self, directory: Path) -> None:
        """Write the log, and direct `append` to its file."""
        self.path = directory / OUTCOME_LOG_FILENAME
        header = LogHeader(shard=self.shard, conditions=self.conditions).model_dump(mode="json")
        with write_atomically(self.path, durable=True) as temporary_path:
            temporary_path.write_bytes(b"".join(map(_encode_line, [header, *self.outcomes.values()])))

    def append(self, outcome: Outcome) -> None:
        if self.path:
            with self.path.open("ab") as file:
                file.write(_encode_line(outcome))
                file.flush()
                os.fsync(file.fileno())
        self.outcomes[outcome["episode"]] = outcome


def read_outcome_log(directory: Path) -> OutcomeLog:
    path = directory / OUTCOME_LOG_FILENAME
    if not path.is_file():
        raise AcotError(
            f"{directory}: {OUTCOME_LOG_FILENAME} not found. Pass the --out directory of `acot eval --suite`."
        )
    try:
        header_line, *lines = path.read_bytes().split(b"\n")[:-1]  # Drops a truncated last line
        header = LogHeader.model_validate(json.loads(header_line))
        outcomes = {outcome["episode"]: outcome for outcome in map(json.loads, lines)}
        if not outcomes.keys() <= set(header.shard.select_episode_ids(header.conditions.planned_ids)):
            raise ValueError
        if not all(outcome["task"] and "success" in outcome for outcome in outcomes.values()):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        raise AcotError(
            f"{path}: the file is corrupt or from a newer release. Evaluate again with a new --out."
        ) from None
    return OutcomeLog(header.conditions, header.shard, outcomes)


def resume_outcome_log(directory: Path, conditions: EvaluationConditions, shard: Shard) -> OutcomeLog:
    stored = read_outcome_log(directory)
    hint = "Repeat the original command with --resume, or pass a different --out."
    conditions.validate_equal(stored.conditions, f"{directory}: the stored evaluation", hint)
    if stored.shard != shard:
        raise AcotError(f"{directory} contains shard {stored.shard}, but --shard is {shard}. {hint}")
    return OutcomeLog(conditions, shard, stored.outcomes)


def merge_outcome_logs(directories: Sequence[Path]) -> OutcomeLog:
    """Raise unless `directories` contain each shard of one evaluation exactly once."""
    logs = [read_outcome_log(directory) for directory in directories]
    first_log, shard_count = logs[0], logs[0].shard.shard_count
    shard_directories: dict[Shard, Path] = {}
    hint = "Run all shards with the same command, changing only --shard and --out."
    for directory, log in zip(directories, logs, strict=True):
        first_log.conditions.validate_equal(
            log.conditions, f"Compared with {directories[0]}, {directory}", hint
        )
        if log.shard.shard_count != shard_count:
            raise AcotError(
                f"{directory} contains shard {log.shard}, but {directories[0]} contains "
                f"{first_log.shard}. {hint}"
            )
        if log.shard in shard_directories:
            raise AcotError(
                f"{shard_directories[log.shard]} and {directory} both contain shard {log.shard}. "
                "Pass only one of them."
            )
        if log.pending_ids:
            raise AcotError(
                f"{directory}: shard {log.shard} is incomplete (episodes left: {len(log.pending_ids):,}). "
                "Finish it with --resume."
            )
        shard_directories[log.shard] = directory
    expected_shards = (Shard(index, shard_count) for index in range(1, shard_count + 1))
    if missing := [str(shard) for shard in expected_shards if shard not in shard_directories]:
        raise AcotError(f"Missing shards: {format_truncated_list(missing)}. Pass the directory of each.")
    outcomes = {episode_id: outcome for log in logs for episode_id, outcome in log.outcomes.items()}
    return OutcomeLog(first_log.conditions, SINGLE_SHARD, outcomes)


def _encode_line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record).encode() + b"\n"
