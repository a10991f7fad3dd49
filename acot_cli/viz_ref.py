"""acot viz-ref"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from acot_cli.options import CHECKPOINT_HELP, DataConfigOption, Device, Instruction, Overrides, Seed
from acot_cli.output import JsonFlag, print_result, show_progress

logger = logging.getLogger(__name__)


def viz_ref(
    checkpoint: Annotated[str, typer.Argument(metavar="CKPT", help=CHECKPOINT_HELP)],
    path: Annotated[Path, typer.Argument(metavar="EPISODE", help="An episode file, or a dataset.")],
    episode: Annotated[
        str | None,
        typer.Option(
            metavar="N", help="The episode's ID or name, as in data.exclude. Default: the first held-out one."
        ),
    ] = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", help="An .html or .png file. Only one that acot wrote is overwritten."
        ),
    ] = Path("reference.html"),
    robot: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="A robot's profile, whose model draws the arm in the 3D view."),
    ] = None,
    seed: Seed = 0,
    config_path: DataConfigOption = None,
    instruction: Instruction = None,
    overrides: Overrides = None,
    device: Device = "auto",
    as_json: JsonFlag = False,
) -> None:
    """Visualize a policy's plans along an episode.

    Writes an interactive HTML page or a PNG figure. A rollout from `acot run` shows its recorded plans.
    """
    from acot.config import load_dataset_config
    from acot.errors import ConfigError
    from acot.evaluation.dataset import open_evaluation_dataset
    from acot.evaluation.embodiment_selection import append_embodiment_name
    from acot.policies.network_policy import load_policy
    from acot.robots.profile import find_profile
    from acot.serving.address import is_server_address
    from acot.viz import reference

    reference.validate_output_path(output)
    if is_server_address(checkpoint):
        raise ConfigError(
            "viz-ref needs the checkpoint's data settings and statistics, which a server does not send. "
            "Pass the checkpoint directory."
        )
    profile = None if robot is None else find_profile(robot)
    data_config = load_dataset_config(path, config_path, overrides=overrides) if overrides else config_path
    policy = load_policy(append_embodiment_name(checkpoint, path, data_config), device, real_time=False)
    with show_progress() as progress:
        evaluation_dataset = open_evaluation_dataset(
            path, policy.manifest, data_config, instruction, progress, keep_failed=True
        )
        index = evaluation_dataset.select_episode(episode)
        trace = reference.visualize_episode(
            policy, evaluation_dataset, index, output, seed, progress, profile
        )
    for note in trace.notes:
        logger.info(note)
    metadata = evaluation_dataset.dataset.episode_metadata[index]
    result = {
        "output": output,
        "episode": metadata.episode_id,
        "episode_name": metadata.name,
        "held_out": evaluation_dataset.is_held_out(index),
        "recorded": trace.is_recorded,
        "plans": len(trace.plan_frames),
        "worst_frames": trace.plan_frames[trace.worst_plan_indices].tolist(),
        "worst_errors": [trace.get_peak_error(plan_index) for plan_index in trace.worst_plan_indices],
        "alarm_frames": None if trace.threshold is None else trace.plan_frames[trace.alarms].tolist(),
    }
    print_result(result, f"Wrote {output}, for {trace.caption}", as_json)
