"""Reads the metadata of an openpi or ACoT-VLA checkpoint, which is mainly its normalization statistics."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from acot.codec.codec import Quantity
from acot.config.fields import SmallCount
from acot.errors import CheckpointError, ConfigError, suggest_choice
from acot.interop.file_readers import read_document
from acot.interop.import_options import ImportOptions
from acot.interop.normalization import SourceStatistics
from acot.interop.source_metadata import SourceMetadata
from acot.utils.filesystem import expand_user

STATISTICS_FILE = "norm_stats.json"
METADATA_FILES = ["config.json", f"assets/*{STATISTICS_FILE}"]
PADDED_WIDTH = 32
STATISTICS_KEYS: dict[Quantity, str] = {"state": "state", "actions": "actions", "reference": "coarse_actions"}


class _Statistics(BaseModel):
    norm_stats: dict[str, dict[str, list[float] | None]]


class _Config(BaseModel):
    """The config.json that only openpi's JAX-to-PyTorch converter writes."""

    action_horizon: SmallCount | None = None


def read_source_metadata(directory: Path, assets: str | None, has_ear: bool) -> SourceMetadata:
    config_file, assets_directory = directory / "config.json", directory / "assets"
    config = read_document(config_file, _Config) if config_file.exists() else _Config()
    options = ImportOptions(action_horizon=config.action_horizon)
    files = {
        file.parent.relative_to(assets_directory).as_posix(): file
        for file in sorted(assets_directory.rglob(STATISTICS_FILE))
    }
    if assets is None and len(files) != 1:
        hint = f"a {STATISTICS_FILE}, because the checkpoint has no statistics"
        if files:
            hint = f"the statistics to use, one of: {', '.join(files)}"
        return SourceMetadata(options, hints={"assets": f": {hint}"})
    file = _resolve_statistics_file(files, assets) if assets else next(iter(files.values()))
    statistics = _read_statistics(file, has_ear)
    # Padded statistics do not show where the padding starts, because a real dimension may also be constant.
    state_dim, action_dim = (
        None if statistics[name].width == PADDED_WIDTH else statistics[name].width
        for name in ("state", "actions")
    )
    dimensions = ImportOptions(state_dim=state_dim, prompt_state_width=state_dim, action_dim=action_dim)
    hint = f" ({PADDED_WIDTH} if the robot's input transform pads the state)"
    return SourceMetadata(dimensions.apply_defaults(options), statistics, hints={"prompt_state_width": hint})


def _resolve_statistics_file(files: dict[str, Path], assets: str) -> Path:
    if assets in files:
        return files[assets]
    for file in (expand_user(assets), expand_user(assets) / STATISTICS_FILE):
        if file.is_file():
            return file
    hint = f" {suggest_choice(assets, files)}" if files else ""
    raise ConfigError(
        f"--assets: '{assets}' is neither a directory under assets/ nor a {STATISTICS_FILE}.{hint}"
    )


def _read_statistics(file: Path, has_ear: bool) -> dict[Quantity, SourceStatistics]:
    norm_stats, statistics = read_document(file, _Statistics).norm_stats, {}
    for quantity, key in STATISTICS_KEYS.items():
        if quantity == "reference" and not has_ear:
            continue
        if key not in norm_stats:
            raise CheckpointError(
                f"{file}: no statistics of {key}. Pass the training run's file as --assets."
            )
        columns = {name: np.array(values) for name, values in norm_stats[key].items() if values is not None}
        statistics[quantity] = SourceStatistics(file, key, columns)
    return statistics
