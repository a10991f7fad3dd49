"""acot import"""

import math
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from acot_cli.output import JsonFlag, print_result, show_progress


class Normalization(str, Enum):
    mean_std = "mean_std"
    quantile = "quantile"


class ActionType(str, Enum):
    position = "position"
    delta = "delta"
    velocity = "velocity"


def import_checkpoint(
    source: Annotated[
        Path,
        typer.Argument(metavar="SRC", help="A checkpoint directory, hf://owner/name or gs://bucket/path."),
    ],
    output_directory: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty directory.")],
    recipe: Annotated[
        str | None, typer.Option(help="Preset for the other options: pi05_libero, pi05_droid or acot_libero.")
    ] = None,
    assets: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE", help="Statistics: a directory under assets/, or a norm_stats.json."
        ),
    ] = None,
    normalization: Annotated[
        Normalization | None,
        typer.Option(help="Normalization in training: quantile for pi0.5, mean_std for ACoT-VLA."),
    ] = None,
    state_in_prompt: Annotated[
        bool | None,
        typer.Option(help="Whether the prompt contains the state: openpi's discrete_state_input."),
    ] = None,
    prompt_state_width: Annotated[
        int | None,
        typer.Option(help="Number of state values in the prompt: 32 if padded, as in LeRobot 0.4."),
    ] = None,
    action_horizon: Annotated[int | None, typer.Option(help="Number of actions per chunk.")] = None,
    reference_horizon: Annotated[
        int | None, typer.Option(help="Waypoints per reference: ACoT-VLA's coarse_action_horizon.")
    ] = None,
    reference_stride: Annotated[
        int | None, typer.Option(help="Control steps between waypoints: ACoT-VLA's joint_action_shifts[0].")
    ] = None,
    cameras: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Camera names in training order, without empty camera slots."),
    ] = None,
    state_dim: Annotated[int | None, typer.Option(help="State dimension, without padding.")] = None,
    action_dim: Annotated[int | None, typer.Option(help="Action dimension, without padding.")] = None,
    relative: Annotated[
        str | None,
        typer.Option(metavar="none|0-5,7", help="Actions relative to the state value of the same index."),
    ] = None,
    action_type: Annotated[
        ActionType | None,
        typer.Option(
            help="Type of the non-gripper actions. An arm needs an action space unless they are positions."
        ),
    ] = None,
    grippers: Annotated[
        str | None,
        typer.Option(metavar="6,13", help="Indices of the gripper actions, which are not blended."),
    ] = None,
    adapt_to_pi: Annotated[
        bool | None, typer.Option(help="Whether openpi converted an ALOHA's joint signs and grippers.")
    ] = None,
    image_padding: Annotated[
        int | None,
        typer.Option(
            metavar="-1|-3", help="Padding pixel value. Default: -3 for LeRobot 0.4, else -1 (black)."
        ),
    ] = None,
    fps: Annotated[float | None, typer.Option(help="Control frequency in Hz. 0 accepts any.")] = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="PaliGemma's tokenizer, if SRC has none. Default: download it."),
    ] = None,
    prompt_length: Annotated[
        int | None, typer.Option(help="Padded prompt length in tokens. Default: 200.")
    ] = None,
    flow_steps: Annotated[
        int | None, typer.Option(help="Flow-matching integration steps. Default: 10.")
    ] = None,
    lora_scale: Annotated[float | None, typer.Option(help="openpi's LoRA alpha / rank. Default: 1.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Convert a pi0.5 or ACoT-VLA checkpoint to acot's format.

    If SRC does not record a required training setting, the error lists the options to add.
    """
    from acot.interop import importer
    from acot.interop.import_options import parse_import_options

    options = {
        "assets": assets,
        "normalization": normalization and normalization.value,
        "state_in_prompt": state_in_prompt,
        "prompt_state_width": prompt_state_width,
        "action_horizon": action_horizon,
        "reference_horizon": reference_horizon,
        "reference_stride": reference_stride,
        "cameras": _split_commas(cameras),
        "state_dim": state_dim,
        "action_dim": action_dim,
        "relative": [] if relative == "none" else _split_commas(relative),
        "action_type": action_type and action_type.value,
        "grippers": _split_commas(grippers),
        "adapt_to_pi": adapt_to_pi,
        "image_padding": image_padding,
        "fps": fps,
        "prompt_length": prompt_length,
        "flow_steps": flow_steps,
        "lora_scale": lora_scale,
    }
    with show_progress() as progress:
        result = importer.import_checkpoint(
            source, output_directory, parse_import_options(options, recipe), tokenizer, progress
        )
    codec, model_config, embodiment = result.codec, result.codec.model, result.codec.embodiment
    parameter_count = sum(math.prod(weight.shape) for weight in result.weights.values())
    summary = {
        "out": output_directory,
        "format": result.format,
        "parameters": parameter_count,
        "bytes": sum(file.stat().st_size for file in output_directory.glob("[!.]*")),
        "ear": model_config.ear,
        "iar": model_config.iar,
        "normalization": codec.normalization,
        "state_in_prompt": model_config.state_in_prompt,
        "action_horizon": model_config.action_horizon,
        "cameras": embodiment.cameras,
        "state_dim": embodiment.state_dim,
        "action_dim": embodiment.action_dim,
        "relative": list(codec.relative),
        "adapt_to_pi": codec.adapt_to_pi,
        "image_padding": model_config.image_padding,
        "fps": embodiment.fps,
        "merged_lora": result.merged_lora_count,
        "unused": result.unused_tensors,
    }
    reasoners = [
        *["the EAR"] * model_config.ear,
        *[f"the {model_config.iar} IAR"] * (model_config.iar != "none"),
    ]
    lines = [
        f"Wrote {parameter_count:,} parameters to {output_directory} (source format: {result.format}).",
        f"Model: {'ACoT-VLA with ' + ' and '.join(reasoners) if reasoners else 'pi0.5'}.",
        f"Inputs: cameras {', '.join(embodiment.cameras)}; state dimension {embodiment.state_dim}.",
        f"Outputs: chunks of {model_config.action_horizon} actions of dimension {embodiment.action_dim}.",
        f"Source tensors: {result.merged_lora_count} LoRA merged, {len(result.unused_tensors)} unused.",
    ]
    print_result(summary, "\n".join(lines), as_json)


def _split_commas(text: str | None) -> list[str] | None:
    return None if text is None else [part.strip() for part in text.split(",")]
