"""`acot.evaluate`."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast, overload

from acot.api.loading import PolicyArgument, load
from acot.config.data import DatasetConfig
from acot.config.loading import ConfigSource
from acot.data.dataset import Dataset
from acot.envs.pool import PoolConfig
from acot.envs.protocol import StepLimits
from acot.errors import ConfigError, suggest_choice
from acot.evaluation.conditions import EXPERT
from acot.evaluation.config import DatasetEvaluationConfig, SuiteEvaluationConfig, parse_shard
from acot.evaluation.embodiment_selection import append_embodiment_name
from acot.evaluation.policy_source import LazyPolicy
from acot.evaluation.report import SuiteResult
from acot.evaluation.runner import DatasetResult, evaluate_dataset, evaluate_suite
from acot.policies.validation import validate_policy
from acot.types import Policy, ProgressCallback, ignore_progress
from acot.utils.arguments import PathArgument, parse_integer, parse_path, translate_os_errors, validate_type

if TYPE_CHECKING:
    from typing_extensions import Unpack

DEFAULT_VIDEO_COUNT = 3
ARGUMENT_TYPES = {
    "suite_options": (Mapping, "a mapping"),
    "python": (str | os.PathLike, "the path of an interpreter"),
    "timeout": (Real, "a number of seconds"),
    "shard": (str, "a string such as '1/4'"),
}


class SuiteArguments(TypedDict, total=False):
    """The optional keyword arguments of `evaluate`. A dataset takes only the first two."""

    output_directory: PathArgument | None
    """Directory for the report and the videos, where "auto" is runs/eval/SUITE-N; by default no files."""
    actions_per_chunk: int | None
    """Leading actions of each chunk to execute, or on a dataset to score; by default the suite's count or
    half the chunk, and on a dataset all."""
    tasks: Sequence[str] | None
    """Task names, indices or group names; by default all tasks."""
    replay: Sequence[int] | None
    """Episode ids to run instead of `tasks` and `episodes`."""
    suite_options: Mapping[str, Any] | None
    """Keyword arguments of the suite, as JSON values."""
    step_limits: StepLimits | None
    """Maximum episode lengths: "usual" for the benchmark's, or "authors" for the longer ones of ACoT-VLA."""
    workers: int | None
    """Simulator processes, where 0 uses this process; by default as many as cores and memory allow."""
    python: PathArgument | None
    """The interpreter of the simulator's environment."""
    timeout: float | None
    """Maximum duration of a simulator's start, reset or step, in seconds; by default 300."""
    resume: bool | None
    """Whether to resume the evaluation in `output_directory`, and retry its simulator errors."""
    shard: str | None
    """The part of the episodes to run, as "I/N"."""
    videos: int | None
    """Maximum number of failure videos in `output_directory`; by default 3."""
    monitor: bool | None
    """Whether to compute the monitor's metrics; by default if it is calibrated."""
    first_plans: int | None
    """Number of plans after which the monitor's score is used for the AUROC; by default 4."""


@overload
def evaluate(
    policy: PolicyArgument | LazyPolicy[Policy],
    suite: str,
    *,
    episodes: int | None = None,
    seed: int = 0,
    instruction: str | None = None,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[SuiteArguments],
) -> SuiteResult: ...


@overload
def evaluate(
    policy: PolicyArgument | LazyPolicy[Policy],
    *,
    data: PathArgument | Dataset,
    episodes: int | None = None,
    seed: int = 0,
    instruction: str | None = None,
    data_config: ConfigSource | DatasetConfig | None = None,
    progress: ProgressCallback = ignore_progress,
    output_directory: PathArgument | None = None,
    actions_per_chunk: int | None = None,
) -> DatasetResult: ...


def evaluate(
    policy: PolicyArgument | LazyPolicy[Policy],
    suite: str | None = None,
    *,
    data: PathArgument | Dataset | None = None,
    episodes: int | None = None,
    seed: int = 0,
    instruction: str | None = None,
    data_config: ConfigSource | DatasetConfig | None = None,
    progress: ProgressCallback = ignore_progress,
    **arguments: Unpack[SuiteArguments],
) -> SuiteResult | DatasetResult:
    """Measure a policy's success rate on a suite, or its open-loop action error on a dataset.

    Args:
        policy: Anything that `acot.load` opens, a loaded or custom policy, or "expert" for the suite's
            scripted policy.
        suite: A suite's name, such as "pick" or "gym:ID".
        data: A dataset or its path. Its held-out episodes are used, or all if none is held out.
        episodes: The episode count. None uses the benchmark's or the dataset's, otherwise 200.
        seed: Seed of the scenes and of the policy's noise.
        instruction: The instruction for every episode of a dataset or a Gymnasium suite.
        data_config: Settings for `data` that override the checkpoint's, as for `acot.open_dataset`.
        progress: Called with (stage, completed, total, status).
        **arguments: The settings that `SuiteArguments` lists. A dataset takes only `output_directory` and
            `actions_per_chunk`.

    Returns:
        A `SuiteResult` for a suite, and a `DatasetResult` for a dataset.

    Raises:
        ConfigError: An argument is invalid, or has no effect.
        AcotError: The policy, the dataset or the simulator is unusable, or they are incompatible.
    """
    if unknown_names := arguments.keys() - SuiteArguments.__annotations__.keys():
        choices = ["data", "episodes", "seed", "instruction", "data_config", *SuiteArguments.__annotations__]
        name = min(unknown_names)
        hint = suggest_choice({"out": "output_directory", "config": "data_config"}.get(name, name), choices)
        if name in ("device", "precision", "flow_steps"):
            hint = "Pass it to acot.load."
        raise ConfigError(f"evaluate has no argument '{name}'. {hint}")
    if (suite is None) == (data is None):
        raise ConfigError("Pass either suite=NAME (closed loop) or data=PATH (open loop).")
    validate_type("instruction", instruction, str | None, "a string")
    validate_type("progress", progress, Callable, "a function of (stage, completed, total, status)")
    with translate_os_errors(), ExitStack() as stack:
        if suite is not None:
            if data_config is not None:
                raise ConfigError("data_config requires data, not suite.")
            suite_config = build_suite_config(suite, episodes, seed, instruction, arguments)
            return _evaluate_with_videos(
                _defer_policy(policy, stack), suite_config, arguments.get("videos"), progress
            )
        for name, value in arguments.items():
            if value is not None and name not in ("output_directory", "actions_per_chunk"):
                raise ConfigError(f"{name} requires suite, not data.")
        if isinstance(data, Dataset):
            if data_config is not None:
                raise ConfigError("data_config requires a path as data. Pass it to open_dataset instead.")
            data_config, data = data.get_selection_config(), data.path
        config = DatasetEvaluationConfig(
            parse_path("data", data),
            data_config=data_config,
            instruction=instruction,
            episodes=episodes,
            seed=seed,
            actions_per_chunk=arguments.get("actions_per_chunk"),
            output_directory=_parse_output_directory(arguments.get("output_directory")),
        )
        if isinstance(policy, str | os.PathLike) and policy != EXPERT:
            policy = append_embodiment_name(os.fsdecode(policy), config.path, data_config)
        if (lazy_policy := _defer_policy(policy, stack)) is None:
            raise ConfigError("The scripted expert requires suite, not data.")
        return evaluate_dataset(lazy_policy.load(None), config, progress)


def build_suite_config(
    suite: str, episodes: int | None, seed: int, instruction: str | None, arguments: SuiteArguments
) -> SuiteEvaluationConfig:
    """Validate the arguments of `evaluate`, and convert them to the configs of the runner and the pool."""
    values: dict[str, Any] = {name: value for name, value in arguments.items() if value is not None}
    values.pop("videos", None)
    for name, (expected_type, description) in ARGUMENT_TYPES.items():
        if name in values:
            validate_type(name, values[name], expected_type, description)
    if instruction is not None:
        values["suite_options"] = {**values.get("suite_options", {}), "instruction": instruction}
    for name, minimum in (("workers", 0), ("actions_per_chunk", 1)):
        if name in values:
            values[name] = parse_integer(name, values[name], minimum)
    if "python" in values:
        values["python"] = os.path.expanduser(values["python"])  # noqa: PTH111  # Path would drop a leading ./
    elif _is_registered_locally(suite):
        values.setdefault("workers", 0)
    if "shard" in values:
        values["shard"] = parse_shard(values["shard"])
    values["output_directory"] = _parse_output_directory(values.get("output_directory"))
    pool_values = {field.name: values.pop(field.name) for field in fields(PoolConfig) if field.name in values}
    return SuiteEvaluationConfig(
        suite, episodes=episodes, seed=seed, pool=PoolConfig(**pool_values), **values
    )


def _is_registered_locally(suite: object) -> bool:
    """Whether `suite` is a gym:ID that the caller registered, and that worker processes would not find."""
    prefix, _, env_id = str(suite).partition(":")
    spec = getattr(sys.modules.get("gymnasium"), "registry", {}).get(env_id) if prefix == "gym" else None
    return spec is not None and not str(spec.entry_point).startswith("gymnasium.")


def _parse_output_directory(value: PathArgument | None) -> Path | Literal["auto"] | None:
    if value is None:
        return None
    return "auto" if value == "auto" else parse_path("output_directory", value)


def _defer_policy(policy: PolicyArgument | LazyPolicy[Policy], stack: ExitStack) -> LazyPolicy[Policy] | None:
    """None is the scripted expert. `stack` closes a policy that is loaded here."""
    if isinstance(policy, LazyPolicy):
        return policy
    if isinstance(policy, str) and policy == EXPERT:
        return None
    if isinstance(policy, str | os.PathLike):
        return LazyPolicy(
            lambda embodiment: stack.enter_context(
                closing(load(policy, embodiment=embodiment, real_time=False))
            )
        )
    validate_policy(policy)
    return LazyPolicy(lambda _: cast(Policy, policy))  # The runner supplies the optional members.


def _evaluate_with_videos(
    policy: LazyPolicy[Policy] | None,
    config: SuiteEvaluationConfig,
    videos: int | None,
    progress: ProgressCallback,
) -> SuiteResult:
    max_videos = DEFAULT_VIDEO_COUNT if videos is None else parse_integer("videos", videos, 0)
    if config.output_directory is None:
        if videos:
            raise ConfigError(f"videos={videos} requires output_directory.")
        result = evaluate_suite(policy, config, progress=progress)
    else:
        from acot.viz.failure_videos import FailureVideoRecorder  # Deferred, because it imports PyAV.

        recorder = FailureVideoRecorder(max_videos, progress)
        result = evaluate_suite(policy, config, [recorder], progress)
        result = replace(result, videos=recorder.list_videos())
    if config.pool.python and result.replay_command:  # A local path, which eval.json does not store
        command = f"{result.replay_command} --python {shlex.quote(config.pool.python)}"
        result = replace(result, replay_command=command)
    return result
