"""acot bench"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from acot_cli.init import TEMPLATES
from acot_cli.options import Device, FlowSteps, Overrides, Precision
from acot_cli.output import JsonFlag, print_result, show_progress

if TYPE_CHECKING:
    from acot.bench.infer import InferenceBenchmarkResult
    from acot.bench.target import BenchmarkTarget

app = typer.Typer(no_args_is_help=True, help="Measure speed and memory on this machine.")

TargetArgument = Annotated[
    str,
    typer.Argument(
        metavar="CKPT | TEMPLATE | CONFIG",
        help="A checkpoint, a template such as pi05, or a TOML file. The last two get random weights.",
    ),
]


def find_benchmark_target(name: str, overrides: list[str] | None) -> BenchmarkTarget:
    """An existing file or directory takes precedence over a template of the same name."""
    from acot.bench.target import open_benchmark_target
    from acot.errors import ConfigError, suggest_choice
    from acot.robots.profile import ROBOTS

    model_templates = [
        template for template in TEMPLATES if template not in ROBOTS and not template.startswith("ablate-")
    ]
    is_template = name.replace("-", "").isalnum() and not Path(name).exists()
    if is_template and name not in model_templates:
        hint = suggest_choice(name, model_templates)
        raise ConfigError(f"There is no checkpoint, config or model template '{name}'. {hint}")
    return open_benchmark_target(
        Path(str(TEMPLATES[name])) if is_template else name, overrides or [], is_template=is_template
    )


@app.command()
def infer(
    name: TargetArgument,
    precision: Precision = "auto",
    flow_steps: FlowSteps = None,
    batch: Annotated[int, typer.Option(min=1, max=256, help="Number of requests per batch.")] = 1,
    samples: Annotated[int, typer.Option(min=1, max=64, help="Number of samples per request.")] = 1,
    plans: Annotated[
        int | None,
        typer.Option(min=1, help="Number of timed calls. Default: as many as fit in 5 s, from 3 to 200."),
    ] = None,
    device: Device = "auto",
    overrides: Overrides = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure inference latency by stage.

    The latency is compared with the minimum that this machine's matmul throughput allows.
    """
    target = find_benchmark_target(name, overrides)
    from acot.bench.infer import benchmark_inference

    with show_progress() as progress:
        result = benchmark_inference(
            target,
            device=device,
            precision=precision,
            flow_steps=flow_steps,
            batch_size=batch,
            sample_count=samples,
            plan_count=plans,
            progress=progress,
        )
    text = _format_inference_result(name, result, has_random_weights=target.checkpoint_directory is None)
    print_result(asdict(result), text, as_json)


def _format_inference_result(name: str, result: InferenceBenchmarkResult, has_random_weights: bool) -> str:
    threads = f", threads: {result.threads}" if result.device == "cpu" else ""
    total_ms = sum(result.stages_ms.values())
    lines = [
        f"{name}: {result.parameters:,} parameters{', random' if has_random_weights else ''}, "
        f"in {result.precision} on {result.device}{threads}",
        f"Cameras: {result.cameras} of {result.image_size} px. Prompt: {result.prompt_tokens} tokens. "
        f"Reference horizon: {result.reference_rows}. Action horizon: {result.action_rows}",
        f"Flow steps per expert: {result.flow_steps}. Batch size: {result.batch}. "
        f"Samples per request: {result.samples}",
        f"Latency: {result.median_ms:,.1f} ms, the median of {result.plans}. "
        f"Fastest: {result.fastest_ms:,.1f} ms",
        *(f"  {stage:<9}{ms:>11,.1f} ms {ms / total_ms:>4.0%}" for stage, ms in result.stages_ms.items()),
        *(["  Stages were timed in separate, uncompiled calls."] if total_ms and not threads else []),
        f"Compute bound: {result.floor_ms:,.2f} ms, for {result.flops / 1e9:,.2f} GFLOP at the fastest "
        f"kernel's {result.matrix_rate / 1e9:,.0f} GFLOP/s",
        f"Utilization: {result.rate_share:.0%}",
        f"Peak memory: {result.peak_memory_bytes / 1e9:.2f} GB",
    ]
    return "\n".join(lines)
