"""Selecting a dataset's episodes: one by `--episode`, or those of a resumed run."""

from contextlib import suppress

from acot.checkpoints.manifest import TrainingDatasetInfo
from acot.config.data import ALL_SPLITS, DatasetConfig
from acot.data.dataset import Dataset, open_dataset
from acot.data.episode_selectors import EpisodeLookup
from acot.errors import AcotError, ConfigError, format_truncated_list
from acot.types import DatasetProblem

KEEP_FAILED_HINT = "To include a failed or unlabeled episode, set keep_failed = true in --config."


def find_episode_index(dataset: Dataset, key: str) -> int:
    """The index in `dataset` of the episode that `key` names, as in data.exclude."""
    episode_metadata = dataset.source.episode_metadata
    lookup = EpisodeLookup(dataset.path, episode_metadata, must_exist=True)
    source_index, *other_indices = lookup.find_indices(key, "--episode")
    if other_indices:
        raise ConfigError(f"--episode {key} matches {len(other_indices) + 1} episodes. Pass one ID or name.")
    if source_index not in dataset.source_indices:
        name = episode_metadata[source_index].name
        if name not in dataset.excluded_names:
            raise ConfigError(f"{dataset.path}: {name} is skipped. {KEEP_FAILED_HINT}")
        cause = "is in data.exclude" + (", or not in data.episodes." if dataset.config.episodes else ".")
        raise ConfigError(f"{dataset.path}: {name} {cause}")
    return dataset.source_indices.index(source_index)


def restore_episodes(dataset: Dataset, config: DatasetConfig, recorded: TrainingDatasetInfo) -> Dataset:
    """Add back the episodes of a resumed run that a success label or a split mask now filters out."""
    is_same_selection = all(
        getattr(config, key) == getattr(recorded.settings, key) for key in ("keep_failed", "split", "success")
    )
    if len(dataset) >= len(recorded.episodes) or not is_same_selection:
        return dataset
    assert config.path
    changes = {"keep_failed": True, "split": config.split or ALL_SPLITS}
    restored = open_dataset(config.path, config.model_copy(update=changes))
    names, fingerprints = {metadata.name for metadata in dataset.episode_metadata}, set(recorded.episodes)
    added_names = []
    for index, metadata in enumerate(restored.episode_metadata):
        with suppress(AcotError):  # The run was not trained on a corrupt episode.
            if metadata.name not in names and restored.read_episode(index).fingerprint in fingerprints:
                added_names.append(metadata.name)
    if not added_names:
        return dataset
    message = (
        f"a new run would skip {format_truncated_list(added_names)}, but this one resumes with its "
        "original episodes. To train without them, fine-tune it with train.start."
    )
    restored.problems.append(DatasetProblem("warning", message, code="settings"))
    names.update(added_names)
    restored.source_indices = [
        index for index in restored.source_indices if restored.source.episode_metadata[index].name in names
    ]
    restored.episode_metadata = [metadata for metadata in restored.episode_metadata if metadata.name in names]
    restored.config = dataset.config  # The next checkpoint stores the original config.
    return restored
