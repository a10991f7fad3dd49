"""Validated configs of an evaluation and of a monitor calibration."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from pathlib import Path
from typing import Literal, NamedTuple

from acot.config.data import DatasetConfig
from acot.config.loading import ConfigSource
from acot.envs.pool import DEFAULT_POOL_CONFIG, PoolConfig
from acot.envs.registry import SUITES
from acot.errors import ConfigError
from acot.utils.arguments import parse_integer, validate_list, validate_type

DEFAULT_FIRST_PLANS = 4


class Shard(NamedTuple):
    """Every `shard_count`-th episode of an evaluation. `shard_index` starts at 1."""

    shard_index: int = 1
    shard_count: int = 1

    def __str__(self) -> str:
        return f"{self.shard_index}/{self.shard_count}"

    def select_episode_ids(self, episode_ids: Sequence[int]) -> Sequence[int]:
        """This shard's interleaved subset."""
        return episode_ids[self.shard_index - 1 :: self.shard_count]


SINGLE_SHARD = Shard()


def parse_shard(text: str) -> Shard:
    """Parse "I/N", where I counts from 1."""
    if not (match := re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)):
        raise ConfigError(f"--shard must have the form I/N, such as 1/4, got '{text}'.")
    return Shard(int(match[1]), int(match[2]))


@dataclass(frozen=True)
class SuiteEvaluationConfig:
    """Settings of `evaluate_suite`. They correspond to the options of `acot eval --suite`."""

    suite: str
    """Name of a registered suite, such as "pick" or "libero_10"."""
    _: KW_ONLY
    tasks: Sequence[str] = ()
    """Task names, indices or group names; empty selects all tasks."""
    episodes: int | None = None
    """Total episode count; None uses the benchmark's count, or 200 if it defines none."""
    seed: int = 0
    """Seed of the scenes and of the policy's noise."""
    replay: Sequence[int] = ()
    """Episode ids to run instead of `tasks` and `episodes`."""
    start_index: int = 0
    """Number of scheduled episodes to skip, for extending an earlier evaluation."""
    shard: Shard = SINGLE_SHARD
    """The part of the episodes to run."""
    output_directory: Path | Literal["auto"] | None = None
    """Directory for the outcome log and the report; "auto" is runs/eval/SUITE-N, and None writes no files."""
    resume: bool = False
    """Whether to resume the evaluation in `output_directory` and retry its simulator errors."""
    monitor: bool | None = None
    """Whether to compute the monitor's metrics; None does so if it is calibrated or `first_plans` is set."""
    first_plans: int | None = None
    """Number of plans after which the monitor's score is used for the AUROC; None is 4."""
    fail_fast: bool = False
    """Whether a simulator error raises instead of being recorded as the episode's outcome."""
    pool: PoolConfig = DEFAULT_POOL_CONFIG
    """Worker count, interpreter, timeout and step limits of the simulator."""

    def __post_init__(self) -> None:
        validate_type("suite", self.suite, str, "a suite's name")
        SUITES.get_target(self.suite)  # Raises for an unknown name, before it becomes part of a path.
        _parse_integer_fields(self, seed=0, start_index=0)
        _parse_integer_fields(self, is_optional=True, episodes=1, first_plans=1)
        validate_list("tasks", self.tasks, str, "strings")
        validate_list("replay", self.replay, Integral, "episode ids")
        object.__setattr__(self, "replay", [parse_integer("replay", value, 0) for value in self.replay])
        validate_type("resume", self.resume, bool, "True or False")
        validate_type("monitor", self.monitor, bool | None, "True, False or None")
        if not 1 <= self.shard.shard_index <= self.shard.shard_count:
            raise ConfigError(f"--shard must be I/N with I in [1, N], got {self.shard}.")
        if self.replay and (self.tasks or self.episodes):
            raise ConfigError("--replay selects episodes by id. Remove --tasks and --episodes.")
        if self.resume and self.output_directory in (None, "auto"):
            raise ConfigError("--resume requires --out, the directory of the evaluation to resume.")
        if self.first_plans and self.monitor is False:
            raise ConfigError("--first-plans requires the monitor. Remove --no-monitor.")


@dataclass(frozen=True)
class DatasetEvaluationConfig:
    """Settings of `evaluate_dataset`. They correspond to the options of `acot eval --data`."""

    path: Path
    """The dataset's directory or file, or hf://owner/name."""
    _: KW_ONLY
    data_config: ConfigSource | DatasetConfig | None = None
    """Data settings that override the checkpoint's, in any form that `acot.open_dataset` takes."""
    instruction: str | None = None
    """The instruction for every episode."""
    episodes: int | None = None
    """Maximum episode count; None uses all eligible episodes."""
    seed: int = 0
    """Seed of the policy's noise."""
    actions_per_chunk: int | None = None
    """Leading actions of each chunk to score, by default all; in a calibration, the steps between plans."""
    output_directory: Path | Literal["auto"] | None = None
    """Directory for the report; "auto" is runs/eval/data-N, and None writes no files."""

    def __post_init__(self) -> None:
        _parse_integer_fields(self, seed=0)
        _parse_integer_fields(self, is_optional=True, episodes=1, actions_per_chunk=1)


@dataclass(frozen=True)
class CalibrationConfig:
    """Settings of `calibrate_monitor`."""

    source: SuiteEvaluationConfig | DatasetEvaluationConfig
    """The episodes to calibrate on; of a suite's config, `tasks`, `episodes`, `seed` and `pool` apply."""
    false_alarm_rate: float
    """Maximum expected fraction of successful episodes that raise an alarm."""

    def __post_init__(self) -> None:
        if not 0 < self.false_alarm_rate < 1:
            raise ConfigError(
                f"--false-alarm-rate must be in (0, 1), such as 0.1 for 10%, got {self.false_alarm_rate:g}."
            )


def validate_actions_per_chunk(actions_per_chunk: int | None, horizon: int) -> None:
    """Raise if `actions_per_chunk` exceeds `horizon`, the length of the policy's chunks."""
    if actions_per_chunk and actions_per_chunk > horizon:
        raise ConfigError(
            f"--actions-per-chunk must be at most {horizon}, the policy's chunk length, "
            f"got {actions_per_chunk}."
        )


def _parse_integer_fields(config: object, is_optional: bool = False, **minimums: int) -> None:
    for name, minimum in minimums.items():
        if (value := getattr(config, name)) is not None or not is_optional:
            object.__setattr__(config, name, parse_integer(name, value, minimum))
