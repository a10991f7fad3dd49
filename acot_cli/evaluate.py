"""acot eval"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from acot_cli import evaluation_report
from acot_cli.options import (
    POLICY_HELP,
    SUITE_HELP,
    ActionsPerChunk,
    DataConfigOption,
    Device,
    Expert,
    FlowSteps,
    Instruction,
    Overrides,
    Precision,
    Python,
    Seed,
    SuiteOptions,
    Timeout,
    Workers,
)
from acot_cli.output import JsonFlag, exit_with_result, print_result, show_progress

if TYPE_CHECKING:
    from acot.evaluation.config import CalibrationConfig
    from acot.evaluation.policy_source import CheckpointPolicy, LazyPolicy
    from acot.evaluation.report import SuiteResult

logger = logging.getLogger(__name__)

DEFAULT_FALSE_ALARM_RATE = 0.1

ReportDirectory = Annotated[
    Path | None,
    typer.Option(
        "--out", help="New or empty directory for the report. Default: runs/eval/SUITE-N or data-N."
    ),
]


class StepLimitsChoice(str, Enum):
    DEFAULT = "usual"  # The documented option value, which eval.json also stores
    AUTHORS = "authors"


def evaluate(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CKPT", help=f"{POLICY_HELP} Or `expert`, the suite's scripted policy.")
    ],
    extra_tasks: Annotated[list[str] | None, typer.Argument(hidden=True, metavar="TASK")] = None,
    suite: Annotated[
        str | None, typer.Option(help=f"Simulator suite for closed-loop rollouts. {SUITE_HELP}")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="Dataset for open-loop evaluation.")] = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TASK...",
            help="Tasks by name, index or group (a sub-suite, category or track), case-insensitive. Groups "
            "of different types are intersected. Default: all.",
        ),
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1_000_000,
            help="Total episode count, at most the tasks' fixed initial states. Default: the benchmark's or "
            "the dataset's count, otherwise 200.",
        ),
    ] = None,
    replay: Annotated[
        list[int] | None,
        typer.Option(
            min=0,
            metavar="ID",
            help="Run only this episode id, instead of --tasks and --episodes. May be repeated.",
        ),
    ] = None,
    seed: Seed = 0,
    actions_per_chunk: ActionsPerChunk = None,
    step_limits: Annotated[
        StepLimitsChoice | None,
        typer.Option(
            help="Maximum episode lengths: the benchmark's (the default), or on LIBERO and LIBERO-Plus the "
            "longer ones of the ACoT-VLA authors."
        ),
    ] = None,
    workers: Workers = None,
    python: Python = None,
    timeout: Timeout = None,
    output_directory: ReportDirectory = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume the evaluation in --out, and retry its simulator errors.")
    ] = False,
    shard: Annotated[
        str | None,
        typer.Option(metavar="I/N", help="Run only shard I of N. `acot eval-merge` merges shards."),
    ] = None,
    videos: Annotated[
        int | None,
        typer.Option(min=0, max=1000, help="Maximum number of failure videos. Default: 3."),
    ] = None,
    monitor: Annotated[
        bool | None,
        typer.Option(help="Report how well the monitor predicts failures. Default: on if it is calibrated."),
    ] = None,
    first_plans: Annotated[
        int | None,
        typer.Option(
            min=1, help="Compute the monitor's AUROC from its score after this many plans. Default: 4."
        ),
    ] = None,
    calibrate: Annotated[
        bool,
        typer.Option("--calibrate", help="Calibrate the monitor's threshold and save it in the checkpoint."),
    ] = False,
    false_alarm_rate: Annotated[
        float | None,
        typer.Option(
            help=f"Allowed fraction of successes with an alarm. Default: {DEFAULT_FALSE_ALARM_RATE}."
        ),
    ] = None,
    config_path: DataConfigOption = None,
    overrides: Overrides = None,
    instruction: Instruction = None,
    suite_options: SuiteOptions = None,
    expert: Expert = None,
    device: Device = "auto",
    precision: Precision = "auto",
    flow_steps: FlowSteps = None,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a policy in a simulator or on a dataset.

    --suite measures the closed-loop success rate, and --data the open-loop action error, by which it ranks
    the episodes. With --data, --actions-per-chunk scores only that many actions of each chunk. With
    --calibrate, either one calibrates the failure monitor instead.
    """
    import acot
    from acot.api.evaluation import SuiteArguments, build_suite_config
    from acot.config import load_dataset_config
    from acot.envs.options import parse_suite_options
    from acot.errors import ConfigError
    from acot.evaluation.config import CalibrationConfig, DatasetEvaluationConfig
    from acot.evaluation.embodiment_selection import append_embodiment_name
    from acot.evaluation.policy_source import LazyPolicy
    from acot.monitoring.calibration import validate_local_checkpoint
    from acot.serving.address import is_server_address

    if (suite is None) == (data is None):
        raise ConfigError("Pass either --suite NAME (closed loop) or --data PATH (open loop).")
    if extra_tasks and not tasks:
        raise ConfigError(f"Unexpected argument '{extra_tasks[0]}'.")
    is_expert = checkpoint == "expert"
    if is_expert and data:
        raise ConfigError("The scripted expert requires --suite, not --data.")
    if is_expert and calibrate:
        raise ConfigError("The scripted expert has no monitor. Remove --calibrate.")
    if data:
        _reject_options(
            "requires --suite",
            {
                "--tasks": tasks,
                "--step-limits": step_limits,
                "--workers": workers,
                "--python": python,
                "--timeout": timeout,
                "--suite-option": suite_options,
            },
        )
    else:
        _reject_options("requires --data", {"--config": config_path, "--set": overrides})
    if not is_expert:
        _reject_options("requires `expert` as CKPT", {"--expert": expert})
    if data or calibrate:
        _reject_options(
            "cannot be used with --calibrate" if calibrate else "requires --suite",
            {
                "--videos": videos,
                "--monitor" if monitor else "--no-monitor": monitor,
                "--first-plans": first_plans,
                "--shard": shard,
                "--resume": resume or None,
                "--replay": replay,
            },
        )
    if calibrate:
        _reject_options("cannot be used with --calibrate", {"--out": output_directory})
    else:
        _reject_options("requires --calibrate", {"--false-alarm-rate": false_alarm_rate})
    if is_expert or is_server_address(checkpoint):
        _reject_options(
            "requires a checkpoint, not a server or the expert",
            {
                "--device": None if device == "auto" else device,
                "--precision": None if precision == "auto" else precision,
                "--flow-steps": flow_steps,
            },
        )

    policy = LazyPolicy(
        lambda embodiment: acot.load(
            checkpoint,
            device=device,
            precision=precision,
            flow_steps=flow_steps,
            embodiment=embodiment,
            real_time=False,
        )
    )
    arguments = SuiteArguments(
        tasks=[*(tasks or []), *(extra_tasks or [])],
        replay=replay,
        suite_options=parse_suite_options(suite_options, instruction, expert),
        step_limits=step_limits.value if step_limits else None,
        workers=workers,
        python=python,
        timeout=timeout,
        output_directory=output_directory or "auto",
        resume=resume,
        shard=shard,
        videos=videos,
        monitor=monitor,
        first_plans=first_plans,
        actions_per_chunk=actions_per_chunk,
    )
    data_config = (
        load_dataset_config(data, config_path, overrides=overrides) if data and overrides else config_path
    )
    if data and not is_expert:
        checkpoint = append_embodiment_name(checkpoint, data, data_config)
    if calibrate:
        source = (
            DatasetEvaluationConfig(
                data,
                data_config=data_config,
                instruction=instruction,
                episodes=episodes,
                seed=seed,
                actions_per_chunk=actions_per_chunk,
            )
            if data
            else build_suite_config(str(suite), episodes, seed, None, arguments)
        )
        validate_local_checkpoint(checkpoint)
        false_alarm_rate = DEFAULT_FALSE_ALARM_RATE if false_alarm_rate is None else false_alarm_rate
        _run_calibration(policy, CalibrationConfig(source, false_alarm_rate), as_json)
    elif data:
        with show_progress() as progress:
            dataset_result = acot.evaluate(
                policy,
                data=data,
                episodes=episodes,
                seed=seed,
                instruction=instruction,
                data_config=data_config,
                progress=progress,
                output_directory=output_directory or "auto",
                actions_per_chunk=actions_per_chunk,
            )
        report = dataset_result.serialize_report() | {"report": dataset_result.report_path}
        print_result(report, evaluation_report.format_dataset_result(dataset_result), as_json)
    else:
        with show_progress() as progress:
            result = acot.evaluate(
                checkpoint if is_expert else policy,
                str(suite),
                episodes=episodes,
                seed=seed,
                progress=progress,
                **arguments,
            )
        print_suite_result(result, result.videos, as_json)


def print_suite_result(result: SuiteResult, videos: Sequence[Path], as_json: bool) -> None:
    """Exit with code 1 if there were simulator errors."""
    report = result.serialize_report() | {"report": result.report_path, "videos": videos}
    del report["outcomes"]
    text = evaluation_report.format_suite_result(result, len(videos))
    if result.errors:
        logger.error("%s", error := evaluation_report.format_simulator_errors(result.errors))
        exit_with_result(report, text, as_json, error)
    print_result(report, text, as_json)


def _reject_options(reason: str, options: Mapping[str, Any]) -> None:
    """Raise for the first option that is not None."""
    from acot.errors import ConfigError

    for name, value in options.items():
        if value is not None:
            raise ConfigError(f"{name} {reason}.")


def _run_calibration(policy: LazyPolicy[CheckpointPolicy], config: CalibrationConfig, as_json: bool) -> None:
    from acot.evaluation.monitor_calibration import calibrate_monitor

    with show_progress() as progress:
        result = calibrate_monitor(policy, config, progress)
    report = result.calibration.model_dump(exclude={"format_version"}) | {"file": result.path}
    print_result(report, evaluation_report.format_calibration_result(result), as_json)
