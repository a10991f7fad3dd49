"""acot train"""

import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from acot_cli.options import Overrides
from acot_cli.output import (
    INTERRUPTED_EXIT_CODE,
    INTERRUPTED_MESSAGE,
    PREEMPTED_EXIT_CODE,
    JsonFlag,
    print_result,
    show_progress,
)

if TYPE_CHECKING:
    from acot.training.estimate import TrainingEstimate
    from acot.training.result import TrainResult


def train(
    source: Annotated[
        Path,
        typer.Argument(
            metavar="CONFIG",
            help="A TOML file, as from `acot init tiny`. With --resume, also a run directory.",
        ),
    ],
    overrides: Overrides = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume from the run's newest checkpoint, with its settings.")
    ] = False,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Validate the config and data, and estimate memory, disk space and time."
        ),
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Train or fine-tune a policy.

    Ctrl-C, SIGTERM and SIGUSR1 save a checkpoint and stop. The exit code is then 130, or 138 for SIGUSR1.
    """
    import acot
    from acot.utils.signals import PreemptedError, catch_preemption

    if dry_run:
        from acot.training.run_config import load_training_config

        config = load_training_config(source, overrides or [], resume)  # A typo fails before torch's import.
        from acot.training.estimate import estimate_training_cost

        with show_progress() as progress:
            estimate = estimate_training_cost(config, resume, progress)
        print_result(asdict(estimate), _format_estimate(estimate), as_json)
        _exit_process(0)

    with catch_preemption() as preemption:
        try:
            with show_progress() as progress:
                result = acot.train(source, overrides or [], resume=resume, progress=progress)
        except PreemptedError as error:
            print_result({"finished": False, "error": str(error)}, str(error), as_json)
            _exit_process(PREEMPTED_EXIT_CODE)
        document = asdict(result) | ({} if result.finished else {"error": INTERRUPTED_MESSAGE})
        print_result(document, _format_result(result), as_json)
        stop_code = PREEMPTED_EXIT_CODE if preemption.is_requested else INTERRUPTED_EXIT_CODE
        _exit_process(0 if result.finished else stop_code)


def _format_result(result: "TrainResult") -> str:
    from acot.training.result import format_success

    lines = [f"Step {result.step} is saved in {result.checkpoint}"]
    held_out = [
        f"{name} {value:.4g}" for name, value in result.validation.items() if name.endswith(("loss", "rmse"))
    ]
    if held_out:
        lines.append(f"Held out: {', '.join(held_out)}")
    if "success_rate" in result.validation:
        lines.append(f"Closed loop: {format_success(result.validation)}")
    if not result.finished:
        lines.append("Stopped early. Add --resume to continue.")
    return "\n".join(lines)


def _exit_process(code: int) -> NoReturn:
    """Under torchrun, skip interpreter shutdown, during which a torch.distributed thread can abort."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    raise typer.Exit(code)


def _format_estimate(estimate: "TrainingEstimate") -> str:
    memory_gb, available_gb = estimate.memory_bytes / 1e9, estimate.available_memory_bytes / 1e9
    hours = estimate.hours
    rows = {
        "Parameters": f"{estimate.trainable_parameters:,} trainable, of {estimate.parameters:,}",
        "Steps": f"{estimate.steps:,} of {estimate.batch_size} samples ({estimate.epochs:,.1f} epochs)",
        "Device": f"{estimate.ranks} x {estimate.device}, in {estimate.precision}",
        "Each step": estimate.plan.format_summary(),
        "Memory": f"about {memory_gb:.1f} GB per device, of {available_gb:.1f} GB available"
        + (": does not fit" if memory_gb > available_gb else ""),
        "Disk": f"up to {estimate.disk_bytes / 1e9:.3g} GB",
        "Time": f"about {hours:,.1f} hours" if hours >= 1 else f"about {60 * hours:.1f} minutes",
    }
    lines = [f"{name:<12}{text}" for name, text in rows.items()]
    return "\n".join([*lines, "The config and the data are valid. Nothing was trained."])
