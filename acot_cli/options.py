"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from acot_cli.parsing import warn_on_repeated_keys

CHECKPOINT_HELP = (
    "A checkpoint directory, a run directory (also RUN@best or RUN@STEP), or hf://owner/name. "
    "CKPT#NAME selects a co-trained embodiment."
)
POLICY_HELP = f"{CHECKPOINT_HELP} A policy server is ws://host:port or wss://host:port."
DATASET_HELP = "A dataset's directory or file, or hf://owner/name."

ConfigArgument = Annotated[
    Path, typer.Argument(metavar="CONFIG", help="A TOML file, as from `acot init tiny`.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        callback=warn_on_repeated_keys,
        help="Override a config setting. May be repeated.",
    ),
]
DataConfigOption = Annotated[
    Path | None, typer.Option("--config", help="A config whose [data] settings apply.")
]
Instruction = Annotated[str | None, typer.Option(help="The instruction for every episode.")]
Seed = Annotated[int, typer.Option(min=0, help="The random seed of the scenes and the noise.")]
Device = Annotated[str, typer.Option(help="The device: auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[
    str, typer.Option(help="The precision: auto, float32, bfloat16, fp8 (CUDA) or int8 (x86).")
]
FlowSteps = Annotated[
    int | None, typer.Option(min=1, help="Flow steps for each expert. Default: the checkpoint's.")
]
ActionsPerChunk = Annotated[
    int | None,
    typer.Option(
        min=1,
        metavar="N",
        help="Actions to execute from each chunk before the next plan. Default: half of the chunk, or a "
        "benchmark's own count.",
    ),
]

SUITE_HELP = (
    "Built in: pick, long or robust. Others: libero, libero_spatial, libero_object, libero_goal, libero_10, "
    "libero_plus, vlabench, metaworld_mt10, a Gymnasium environment as gym:ID, or a plugin."
)
SuiteOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--suite-option",
        metavar="KEY=VALUE",
        help="An option of the suite. For gym:ID: success, render_fps, exclude, clip_actions, or an "
        "argument of gymnasium.make. May be repeated.",
    ),
]
Expert = Annotated[
    str | None,
    typer.Option(
        metavar="MODULE:FUNCTION", help="For gym:ID, a function that maps an observation to an action."
    ),
]
Workers = Annotated[
    int | None, typer.Option(min=1, max=512, help="Simulator processes. Default: as cores and memory allow.")
]
Python = Annotated[
    str | None, typer.Option(metavar="PATH", help="The interpreter of the simulator's environment.")
]
Timeout = Annotated[
    int | None,
    typer.Option(
        min=1, metavar="SECONDS", help="Timeout of a simulator's start, reset or step. Default: 300."
    ),
]
