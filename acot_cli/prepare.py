"""acot data prepare"""

import logging
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from acot_cli.options import ConfigArgument, Overrides
from acot_cli.output import JsonFlag, print_result, show_progress

if TYPE_CHECKING:
    from acot.codec.codec import Codec

logger = logging.getLogger(__name__)


def prepare(config_path: ConfigArgument, overrides: Overrides = None, as_json: JsonFlag = False) -> None:
    """Validate data, compute statistics and build the cache.

    `acot train` runs the same steps, so this command is optional.
    """
    from acot.config import load_config
    from acot.data.prepare import prepare_training_data

    config = load_config(config_path, overrides or [])
    with show_progress() as progress:
        if config.train.start:  # The checkpoint determines the image size and the tokenizer. Needs torch.
            from acot.training.setup import prepare_data_and_weights

            data = prepare_data_and_weights(config, progress)[0]
        else:
            data = prepare_training_data(config, progress)
    for warning in data.warnings:
        logger.warning(warning)
    codecs = {entry.codec.layout.name: entry.codec for entry in data.embodiments if entry.codec.layout}
    fractions = [weight / sum(data.mixture.weights) for weight in data.mixture.weights]
    entries = list(zip(data.datasets, fractions, data.caches, strict=True))
    result = {
        "training_episodes": len(data.trained_on),
        "training_frames": len(data.training),
        "held_out_episodes": len(data.held_out.segments),
        "held_out_frames": len(data.held_out),
        **_serialize_codec(data.codec),
        "embodiments": {name: _serialize_codec(codec) for name, codec in codecs.items()},
        "datasets": [
            {"path": dataset.path, "share": fraction, "cache": cache.file}
            for dataset, fraction, cache in entries
        ],
    }
    lines = [
        "Episodes: {training_episodes} to train on ({training_frames} frames), "
        "{held_out_episodes} held out ({held_out_frames} frames).".format_map(result),
        *(
            f"{dataset.path}: {fraction:.0%} of the samples, from "
            f"{cache.file.stat().st_size / 1e6:,.1f} MB of images in {cache.file.parent}"
            for dataset, fraction, cache in entries
        ),
    ]
    for name, codec in (codecs or {"": data.codec}).items():
        lines += ["", *([f"Embodiment {name}"] if name else []), *_format_action_table(codec)]
    print_result(result, "\n".join(lines), as_json)


def _serialize_codec(codec: "Codec") -> dict[str, Any]:
    return {
        "relative": [codec.embodiment.action_names[index] for index in codec.relative],
        "statistics": {name: asdict(statistics) for name, statistics in codec.statistics.items()},
    }


def _format_action_table(codec: "Codec") -> list[str]:
    embodiment, action_statistics = codec.embodiment, codec.statistics["actions"]
    width = max(map(len, ["action", *embodiment.action_names]))
    lines = [f"{'action':<{width}}{'mean':>11}{'std':>11}{'min':>11}{'max':>11}  learned as"]
    for index, name in enumerate(codec.embodiment.action_names):
        cells = "".join(
            f"{column[index]:>11.3g}"
            for column in (
                action_statistics.mean,
                action_statistics.std,
                action_statistics.min,
                action_statistics.max,
            )
        )
        state_index = codec.relative.get(index)
        representation = (
            "absolute" if state_index is None else f"relative to {embodiment.state_names[state_index]}"
        )
        lines.append(f"{name:<{width}}{cells}  {representation}")
    return lines
