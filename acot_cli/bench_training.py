"""acot bench train, and acot bench data"""

from dataclasses import asdict
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.bench import TargetArgument, find_benchmark_target
from acot_cli.options import Overrides
from acot_cli.output import JsonFlag, print_result, show_progress

if TYPE_CHECKING:
    from acot.bench.data import DataBenchmarkResult
    from acot.bench.train import TrainingBenchmarkResult


class Precision(str, Enum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"


TrainingPrecision = Annotated[Precision | None, typer.Option(help="Overrides train.precision.")]


def train(
    name: TargetArgument,
    precision: TrainingPrecision = None,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the time of a training step by stage.

    The weights are random, and the samples are synthetic.
    """
    from acot.bench.train import benchmark_training

    result = benchmark_training(find_benchmark_target(name, overrides), precision and precision.value)
    step = f"{result.median_ms:,.1f} ms for {result.batch_size} samples"
    if result.timed_passes < result.passes:
        step += f", extrapolated from {result.timed_passes} of {result.passes} passes"
    threads = f", threads: {result.threads}" if result.device == "cpu" else ""
    rows = {
        "Parameters": f"{result.trainable_parameters:,} trainable, of {result.parameters:,}",
        "Device": f"{result.device} in {result.precision}{threads}",
        "Plan": result.plan.format_summary(),
        "Step": step,
        **_format_stages(result.stages_ms),
        "Throughput": f"{result.samples_per_second:,.1f} samples/s",
        "Compute": f"{result.operations / 1e9:,.1f} GFLOP per step, "
        f"at {result.share_of_linear_rate:.0%} of F.linear's {result.linear_rate / 1e9:,.0f} GFLOP/s "
        f"and {result.share_of_best_rate:.0%} of the fastest kernel's {result.best_rate / 1e9:,.0f}",
        "Estimate": f"{result.estimated_memory_bytes / 1e9:.2f} GB of memory",
    }
    _print_table(result, rows, as_json)


def data(
    name: TargetArgument,
    precision: TrainingPrecision = None,
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the time to load a training batch.

    Without a dataset at data.path, the episodes are synthetic.
    """
    from acot.bench.data import benchmark_data_loading

    target = find_benchmark_target(name, overrides)
    with show_progress() as progress:
        result = benchmark_data_loading(target, precision and precision.value, progress)
    kind = "synthetic " if result.made_up else ""  # `made_up` is a --json key, and cannot change.
    rows = {
        "Data": f"{result.frames:,} {kind}frames at {result.image_size} px, cameras: {result.cameras}",
        "Preparation": f"{result.prepare_seconds:,.1f} s",
        "Batch": f"{result.median_ms:,.1f} ms for {result.batch_size} samples, on {result.device}",
        **_format_stages(result.stages_ms),
        "Throughput": f"{result.samples_per_second:,.0f} samples/s, loader threads: {result.workers}",
    }
    _print_table(result, rows, as_json)


def _format_stages(stages_ms: dict[str, float]) -> dict[str, str]:
    return {f"  {stage}": f"{milliseconds:,.1f} ms" for stage, milliseconds in stages_ms.items()}


def _print_table(
    result: "TrainingBenchmarkResult | DataBenchmarkResult", rows: dict[str, str], as_json: bool
) -> None:
    rows = rows | {"Peak memory": f"{result.peak_memory_bytes / 1e9:.2f} GB"}
    print_result(asdict(result), "\n".join(f"{label:<13}{text}" for label, text in rows.items()), as_json)
