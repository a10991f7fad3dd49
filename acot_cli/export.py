"""acot export"""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from acot_cli.options import CHECKPOINT_HELP, FlowSteps
from acot_cli.output import JsonFlag, print_result, show_progress


class Format(str, Enum):
    safetensors = "safetensors"
    onnx = "onnx"


class Precision(str, Enum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    int8 = "int8"


def export(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help=CHECKPOINT_HELP)],
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    format: Annotated[
        Format, typer.Option(help="File format. An ONNX export runs without torch.")
    ] = Format.safetensors,
    precision: Annotated[
        Precision, typer.Option(help="Precision of the weights and of inference. ONNX supports only float32.")
    ] = Precision.float32,
    flow_steps: FlowSteps = None,
    push: Annotated[
        str | None,
        typer.Option(
            metavar="hf://OWNER/NAME", help="Also upload the export to a new private Hub repository."
        ),
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Make the repository of --push public.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Export a policy for deployment, as safetensors or ONNX.

    The export has no optimizer state. Its plans are verified against those of CKPT.
    It keeps the monitor's threshold only if that was calibrated with the same precision and flow steps.
    """
    from acot.errors import ConfigError

    if public and push is None:
        raise ConfigError("--public requires --push.")
    from acot.checkpoints.manifest import ExportInfo
    from acot.interop.exporter import export_policy

    export_info = ExportInfo(format=format.value, precision=precision.value)
    with show_progress() as progress:
        result = export_policy(
            checkpoint,
            output_directory,
            export_info,
            flow_steps=flow_steps,
            push=push,
            public=public,
            progress=progress,
        )
    byte_count = sum(file.stat().st_size for file in result.files)
    summary = {
        "out": output_directory,
        **export_info.model_dump(),
        "flow_steps": result.manifest.codec.model.flow_steps,
        "parameters": result.parameter_count,
        "bytes": byte_count,
        "difference": result.max_difference,
        "float32_error": result.float32_error,
        "calibrated": result.is_calibrated,
        "pushed": push,
    }
    lines = [
        f"Wrote {output_directory}: {result.parameter_count:,} parameters, {precision.value} {format.value}, "
        f"{byte_count / 1e6:,.2f} MB.",
        f"Maximum difference from the source's plans in {precision.value}: {result.max_difference:.2g} "
        "(normalized action units).",
    ]
    if precision != Precision.float32:
        lines.append(f"RMS error against float32: {result.float32_error:.2g}.")
    if push:
        lines.append(f"Uploaded to {push} ({'public' if public else 'private'}).")
    print_result(summary, "\n".join(lines), as_json)
